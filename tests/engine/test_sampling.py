"""Sampling parameters mean what they say."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from scipy import stats

from ramet import LLM, SamplingParams
from support.models import Reference, edit_json, random_tokens, save_tiny_model

PROMPT = random_tokens(0, 12)


@pytest.fixture(scope="module")
def wide_folder(tmp_path_factory):
    """Its vocabulary spans several of the sampler's blocks."""
    return save_tiny_model("qwen3", tmp_path_factory.mktemp("wide"), vocab_size=2500)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def llm(request, wide_folder):
    with LLM(wide_folder, device=request.param, kv_cache_tokens=8192, seed=0) as llm:
        yield llm


@pytest.fixture(scope="module")
def reference(wide_folder):
    return Reference(wide_folder)


def sample(llm, **settings):
    return llm.generate([PROMPT], SamplingParams(detokenize=False, **settings))[0].outputs


def assert_distributed_as(tokens, probabilities):
    counts = np.bincount(tokens, minlength=len(probabilities))
    assert counts[probabilities == 0].sum() == 0
    # Rarest first, in bins that each expect at least 20 draws.
    order = probabilities.argsort()[(probabilities == 0).sum() :]
    expected = probabilities[order] / probabilities.sum() * len(tokens)
    starts, mass = [0], 0
    for index, value in enumerate(expected[:-1]):
        mass += value
        if mass >= 20:
            starts, mass = [*starts, index + 1], 0
    binned = np.add.reduceat(counts[order], starts), np.add.reduceat(expected, starts)
    assert stats.chisquare(*binned).pvalue > 1e-3


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.6},
        {"top_k": 30},
        {"top_p": 0.5},
        {"min_p": 0.1},
        {"temperature": 1.4, "min_p": 0.02, "top_k": 200, "top_p": 0.8},
    ],
    ids=str,
)
def test_frequencies_follow_the_exact_distribution(llm, reference, settings):
    warpers = {
        "temperature": transformers.TemperatureLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
    }
    logits = reference.logits(PROMPT)[-1:]
    for name, value in settings.items():
        logits = warpers[name](value)(None, logits)
    outputs = sample(llm, n=8000, max_tokens=1, seed=1, **settings)
    assert_distributed_as([o.token_ids[0] for o in outputs], logits[0].double().softmax(0).numpy())


def test_the_draws_of_one_sample_are_independent(llm, reference):
    pair = [7, 2000]
    first = reference.logits(PROMPT)[-1, pair].double().div(5).softmax(0)
    second = torch.stack([reference.logits([*PROMPT, token])[-1, pair] for token in pair])
    joint = first[:, None] * second.double().div(5).softmax(1)
    outputs = sample(llm, n=2000, max_tokens=2, temperature=5, allowed_token_ids=pair, seed=2)
    cells = [2 * pair.index(o.token_ids[0]) + pair.index(o.token_ids[1]) for o in outputs]
    assert_distributed_as(cells, joint.flatten().numpy())


def test_unseeded_samples_differ_unless_the_engine_has_a_seed(tiny_folder):
    def run(seed):
        with LLM(tiny_folder, device="cpu", seed=seed) as llm:
            return [tuple(o.token_ids) for _ in range(2) for o in sample(llm, n=3, max_tokens=12)]

    assert len({*run(None), *run(None), *run(1)}) == 18
    assert run(1) == run(1)


def test_penalties_and_biases(llm, reference):
    bias, allowed = {PROMPT[0]: 3.0, 9: 2.5, 10: -500}, [*PROMPT, 9, 10]
    output = []
    for _ in range(30):
        logits = reference.logits(PROMPT + output)[-1].clone()
        for token, value in bias.items():
            logits[token] += value
        for token in set(PROMPT + output):
            logits[token] *= 1 / 1.3 if logits[token] > 0 else 1.3
            logits[token] -= 0.4 * output.count(token) + 0.7 * (token in output)
        output.append(allowed[logits[allowed].argmax()])
    [actual] = sample(
        llm, temperature=0, max_tokens=30, logit_bias=bias, allowed_token_ids=allowed, logprobs=0,
        repetition_penalty=1.3, frequency_penalty=0.4, presence_penalty=0.7,
    )  # fmt: skip
    assert actual.token_ids == output
    np.testing.assert_allclose(
        actual.token_logprobs, reference.output_logprobs(PROMPT, output), atol=1e-3
    )


def test_min_tokens_holds_a_stop_token_back(llm):
    for least in (0, 1, 5):
        [output] = sample(llm, stop_token_ids=[4], logit_bias={4: 100}, min_tokens=least)
        assert (output.token_ids.index(4), len(output.token_ids)) == (least, least + 1)
        assert output.finish_reason == "stop"


def test_every_eos_id_ends_a_sequence_and_otherwise_the_context_does(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    edit_json(folder / "generation_config.json", eos_token_id=[3, 200])
    with LLM(folder, device="cpu", max_model_len=40) as llm:
        for eos in (3, 200):
            [output] = sample(llm, logit_bias={eos: 100})
            assert (output.token_ids, output.finish_reason) == ([eos], "stop")
        [output] = sample(llm, logit_bias={3: 100}, ignore_eos=True)
        assert (output.token_ids, output.finish_reason) == ([3] * (40 - len(PROMPT)), "length")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("mode", ["raw_logprobs", "temperature_logprobs", "processed_logprobs"])
def test_logprobs_modes(wide_folder, reference, device, mode):
    options = {"kv_cache_tokens": 512, "enforce_eager": True}
    with LLM(wide_folder, device=device, logprobs_mode=mode, **options) as llm:
        [output] = sample(
            llm, temperature=0.6, top_k=9, logit_bias={3: 4}, max_tokens=8, logprobs=2
        )
    logits = reference.logits(PROMPT + output.token_ids)[len(PROMPT) - 1 : -1].clone()
    if mode == "processed_logprobs":
        logits[:, 3] += 4
        logits = transformers.TopKLogitsWarper(9)(None, logits)
    expected = (logits / (1 if mode == "raw_logprobs" else 0.6)).log_softmax(1)
    np.testing.assert_allclose(
        output.token_logprobs, expected[range(8), output.token_ids], atol=1e-3
    )
    alternatives = [list(top.values()) for top in output.top_logprobs]
    np.testing.assert_allclose(alternatives, expected.topk(2).values, atol=1e-3)
