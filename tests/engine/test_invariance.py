"""A request's result does not depend on what else the engine does."""

import numpy as np
import pytest
import torch

from ramet import LLM, SamplingParams
from support.models import random_tokens

SYSTEM, TASKS = random_tokens(0, 40), [random_tokens(1, 50), random_tokens(2, 70)]
PROMPTS = [SYSTEM + task + random_tokens(3, extra) for task in TASKS for extra in (0, 0, 1, 9)]
PROMPTS += [SYSTEM, random_tokens(4, 1), random_tokens(5, 33)]
SETTINGS = [
    {"temperature": 0},
    {"n": 2},
    {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "min_p": 0.01},
    {"prompt_logprobs": 0, "repetition_penalty": 1.4, "frequency_penalty": 0.5},
    {"min_tokens": 20, "stop_token_ids": range(128), "logit_bias": {5: 2}},
]
PARAMS = [
    SamplingParams(
        max_tokens=45 + index, seed=index, logprobs=0, detokenize=False, **SETTINGS[index % 5]
    )
    for index in range(len(PROMPTS))
]


def start(folder, **options):
    return LLM(folder, **({"device": "cpu", "kv_cache_tokens": 4096} | options))


@pytest.fixture(scope="module")
def alone(tiny_folder):
    with start(tiny_folder, enable_prefix_caching=False, max_num_seqs=1) as llm:
        results = llm.generate(PROMPTS, PARAMS)
        assert llm.stats().cached_tokens == 0
    return results


def assert_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        if wanted.prompt_logprobs:
            np.testing.assert_allclose(
                result.prompt_logprobs[1:], wanted.prompt_logprobs[1:], atol=1e-4
            )
        for output, sample in zip(result.outputs, wanted.outputs, strict=True):
            assert (output.token_ids, output.finish_reason) == (
                sample.token_ids,
                sample.finish_reason,
            )
            np.testing.assert_allclose(output.token_logprobs, sample.token_logprobs, atol=1e-4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(("step_tokens", "slots"), [(1024, 4096), (17, 4096), (64, 300)])
def test_batch_order_chunks_cache_and_preemption(
    tiny_folder, alone, device, overlap, step_tokens, slots
):
    options = {"max_num_batched_tokens": step_tokens, "kv_cache_tokens": slots, "device": device}
    with start(tiny_folder, async_scheduling=overlap, **options) as llm:
        assert_same(llm.generate(PROMPTS, PARAMS), alone)
        cold = llm.stats()
        assert_same(llm.generate(PROMPTS[::-1], PARAMS[::-1]), alone[::-1])
        warm = llm.stats()
    assert cold.cached_tokens > 500
    if slots == 300:
        assert cold.preemptions > 0
    else:
        assert warm.cached_tokens > 2 * cold.cached_tokens
    assert (warm.held_slots, warm.free_slots + warm.cached_slots) == (0, slots)


@pytest.mark.parametrize(
    "fairness",
    [
        {"prefill_compute_share": 0.2, "max_parallel_prefills": 1},
        {"prefill_compute_share": 0.75, "prefill_policy": "shortest-first"},
        {"prefill_compute_share": "auto", "max_parallel_prefills": "auto"},
        {"prefill_policy": "decode-aware", "max_parallel_prefills": 3, "decode_refill_target": 2},
    ],
    ids=str,
)
def test_fairness_settings(tiny_folder, alone, fairness):
    options = {"max_num_batched_tokens": 48, "kv_cache_tokens": 400, "async_scheduling": True}
    with start(tiny_folder, **options, **fairness) as llm:
        assert_same(llm.generate(PROMPTS, PARAMS), alone)


@pytest.mark.parametrize("step_tokens", [64, 4096])
def test_prompts_sent_together_compute_their_prefix_once(tiny_folder, step_tokens):
    prefix = random_tokens(0, 200)
    prompts = [[*prefix, index, *random_tokens(index, 9)] for index in range(100)]
    with start(tiny_folder, max_num_batched_tokens=step_tokens) as llm:
        results = llm.generate(prompts, SamplingParams(max_tokens=1, detokenize=False))
        assert llm.stats().computed_tokens == 200 + 100 * 10
    assert [result.num_cached_tokens for result in results] == [0] + [200] * 99


def test_outputs_are_cached_for_the_next_turn_until_a_reset_and_apart_by_salt(tiny_folder):
    params = SamplingParams(max_tokens=10, detokenize=False)
    with start(tiny_folder) as llm:
        turn = [SYSTEM + llm.generate([SYSTEM], params)[0].outputs[0].token_ids + [1, 2]]
        assert llm.generate(turn, params, cache_salt="other")[0].num_cached_tokens == 0
        assert llm.generate(turn, params)[0].num_cached_tokens == len(SYSTEM) + 9
        llm.reset_prefix_cache()
        assert llm.stats().cached_slots == 0
        assert llm.generate(turn, params)[0].num_cached_tokens == 0


def test_two_engines_do_not_touch_each_other(tiny_folder, alone):
    with start(tiny_folder) as first, start(tiny_folder, max_num_seqs=3) as second:
        for llm in (first, second, first):
            assert_same(llm.generate(PROMPTS[:4], PARAMS[:4]), alone[:4])


def test_a_trainers_torch_settings_do_not_reach_the_engine(tiny_folder, alone):
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast("cpu"), start(tiny_folder) as llm:
            assert_same(llm.generate(PROMPTS[:4], PARAMS[:4]), alone[:4])
    finally:
        torch.set_default_dtype(torch.float32)
