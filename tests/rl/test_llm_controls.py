"""The forms that weights come in, and a blocking LLM that must never wait."""

import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from ramet import LLM, EngineError, InvalidInputError, ModelError
from ramet.api.messages import Finish, Tokens
from ramet.api.sampling import SamplingParams
from ramet.front.alternatives import as_dicts
from ramet.front.merging import merge_tokens
from ramet.front.sample import Sample
from support.models import Reference, edit_json
from support.policies import PARAMS, PROMPTS, assert_same, run_with_interlude, samples

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def llm(policies, on_cpu):
    with LLM(policies.old, **on_cpu) as loaded:
        yield loaded


@pytest.mark.parametrize("device", DEVICES)
def test_a_trainers_state_dict_with_a_tied_head_is_accepted(tied_policies, device):
    options = {"device": device, "kv_cache_tokens": 2048, "max_num_batched_tokens": 256}
    options |= {"max_num_seqs": 16, "dtype": "bfloat16" if device == "cuda" else "float32"}
    with LLM(tied_policies.new, **options) as fresh:
        expected = fresh.generate(PROMPTS, PARAMS)
    trainer = Reference(tied_policies.new, device=device).model
    state = trainer.state_dict()
    assert "lm_head.weight" in state
    with LLM(tied_policies.old, **options) as llm:
        for weights in (state, reversed(state.items()), trainer.named_parameters()):
            llm.sleep(2)
            llm.wake_up()
            llm.update_weights(weights)
            assert_same(llm.generate(PROMPTS, PARAMS), expected)
        with pytest.raises(ModelError, match="ties the embeddings"):
            llm.update_weights(state | {"lm_head.weight": -state["lm_head.weight"]})


def test_a_generator_has_one_tensor_alive_at_a_time(llm, policies, fresh):
    alive = weakref.WeakSet()

    def gather(pair):
        assert not alive
        alive.add(whole := pair[1].clone())
        return pair[0], whole

    llm.update_weights(map(gather, policies.new_weights.items()))
    assert_same(llm.generate(PROMPTS, PARAMS), fresh["new"])


@pytest.mark.parametrize(
    ("fault", "message"),
    [("shape", "has shape"), ("truncated", "truncated"), ("config", "holds another model")],
)
def test_a_folder_is_checked_before_any_write(llm, policies, fresh, tmp_path, fault, message):
    folder = shutil.copytree(policies.new, tmp_path / "copy")
    file = folder / "model.safetensors"
    if fault == "shape":
        save_file(policies.new_weights | {"model.norm.weight": torch.ones(3)}, file)
    elif fault == "truncated":
        file.write_bytes(file.read_bytes()[:-9])
    else:
        edit_json(folder / "config.json", rms_norm_eps=0.5)
    with pytest.raises(ModelError, match=message):
        llm.update_weights(folder)
    assert_same(llm.generate(PROMPTS, PARAMS), fresh["old"])


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ("org/model", "is not a folder"),
        (torch.nn.Identity(), "not a Identity"),
        ([torch.ones(2)], "one is a Tensor"),
        ({"model.norm.weight": [1.0]}, "comes with a list"),
        ({"model.norm.weight": torch.ones(128, dtype=torch.int8)}, "must hold floats"),
        (iter(()), "held no weights"),
    ],
)
def test_what_is_no_weights_changes_nothing(llm, fresh, weights, message):
    with pytest.raises((InvalidInputError, ModelError), match=message):
        llm.update_weights(weights)
    assert llm.lifecycle().weight_version == "0"
    assert_same(llm.generate(PROMPTS, PARAMS), fresh["old"])


@pytest.mark.parametrize(
    ("hold", "release", "message"),
    [
        (LLM.pause, LLM.resume, "paused; call resume"),
        (lambda llm: llm.pause("wait"), LLM.resume, "paused; call resume"),
        (LLM.sleep, LLM.wake_up, "asleep"),
        (LLM.begin_weight_update, LLM.abandon_weight_update, "has begun and not finished"),
    ],
)
def test_a_call_that_would_wait_for_ever_raises(llm, fresh, hold, release, message):
    hold(llm)
    with pytest.raises(EngineError, match=message):
        llm.generate(PROMPTS, PARAMS)
    release(llm)
    assert_same(llm.generate(PROMPTS, PARAMS), fresh["old"])


@pytest.mark.parametrize(("hold", "release"), [(LLM.pause, LLM.resume), (LLM.sleep, LLM.wake_up)])
def test_a_feed_that_leaves_requests_frozen_raises(llm, fresh, hold, release):
    with pytest.raises(EngineError, match="the engine is"):
        run_with_interlude(llm, PROMPTS, PARAMS, lambda: hold(llm))
    release(llm)
    assert_same(llm.generate(PROMPTS, PARAMS), fresh["old"])


@pytest.mark.parametrize(
    ("mode", "count", "reason"), [("abort", 4, "abort"), ("wait", 8, "length")]
)
def test_a_pause_ends_or_drains_requests(llm, fresh, mode, count, reason):
    results = run_with_interlude(llm, PROMPTS, PARAMS, lambda: llm.pause(mode))
    for output, whole in zip(samples(results), samples(fresh["old"]), strict=True):
        assert (output.token_ids, output.finish_reason) == (whole.token_ids[:count], reason)
        assert output.weight_versions == [("0", count)]


def test_a_thread_cannot_add_to_an_update_that_took_over(llm, policies, fresh):
    with ThreadPoolExecutor(1) as other:
        llm.begin_weight_update()
        other.submit(llm.begin_weight_update).result()
        other.submit(llm.load_weights, policies.new).result()
        with pytest.raises(EngineError, match="another call has taken over"):
            llm.load_weights(policies.old)
        llm.abandon_weight_update()
        other.submit(llm.finish_weight_update).result()
    assert_same(llm.generate(PROMPTS, PARAMS), fresh["new"])


def test_threads_may_share_the_calls_of_updates_in_turn(llm, policies):
    with ThreadPoolExecutor(1) as other:
        llm.begin_weight_update()
        llm.sleep()
        llm.wake_up()
        with pytest.raises(EngineError, match="because the engine was put to sleep"):
            other.submit(llm.load_weights, policies.new).result()
        other.submit(llm.begin_weight_update).result()
        llm.load_weights(policies.new)
        assert llm.finish_weight_update() == "1"
        llm.begin_weight_update()
        other.submit(llm.load_weights, policies.new).result()


def test_a_thread_that_was_refused_may_join_the_next_update(llm, policies):
    with ThreadPoolExecutor(1) as other:
        llm.begin_weight_update()
        other.submit(llm.begin_weight_update).result()
        with pytest.raises(EngineError, match="another call has taken over"):
            llm.load_weights(policies.new)
        other.submit(llm.begin_weight_update).result()
        llm.load_weights(policies.new)
        assert llm.finish_weight_update() == "1"


def test_bad_choices_are_named(llm):
    for call, name in ((llm.pause, "mode"), (llm.sleep, "level"), (llm.wake_up, "tags")):
        with pytest.raises(InvalidInputError, match=f"{name}='soon'"):
            call("soon")
    with pytest.raises(EngineError, match="none was begun"):
        llm.finish_weight_update()
    assert llm.lifecycle().hold_reason is None


@pytest.mark.parametrize("mode", ["raw_logprobs", "temperature_logprobs", "processed_logprobs"])
def test_logprobs_are_those_of_the_mode(policies, on_cpu, mode):
    params = PARAMS.replace(temperature=0.5, top_k=2, logprobs=4)
    with LLM(policies.old, logprobs_mode=mode, **on_cpu) as llm:
        llm.update_weights(policies.new)
        (output,) = samples(llm.generate(PROMPTS[:1], params))
    logits = Reference(policies.new).logits(PROMPTS[0] + output.token_ids)[-9:-1]
    logits = logits if mode == "raw_logprobs" else logits / 0.5
    if mode == "processed_logprobs":
        logits = logits.masked_fill(logits < logits.topk(2).values[:, 1:], -torch.inf)
    expected = logits.log_softmax(1)
    np.testing.assert_allclose(
        output.token_logprobs, expected[range(8), output.token_ids], atol=1e-3
    )
    for top, row in zip(output.top_logprobs, expected, strict=True):
        assert list(top) == row.topk(2 if mode == "processed_logprobs" else 4).indices.tolist()


def tokens_of(token_ids, version):
    ids, counts, finishes, cached = np.array([[0], [len(token_ids)], [Finish.RUNNING], [0]])
    logprobs = np.zeros(len(token_ids), np.float32)
    return Tokens(ids, counts, finishes, cached, np.array(token_ids), logprobs, None, version)


@pytest.mark.parametrize(
    ("stop", "runs"), [("d", [("0", 4)]), ("de", [("0", 4), ("1", 1)]), ("b", [("0", 2)])]
)
def test_versions_survive_merging_and_a_stop_string(llm, stop, runs):
    encode = llm.get_tokenizer().encode
    steps = [("ab", "0"), ("cd", "0"), ("ef", "1"), ("gh", "1")]
    merged = merge_tokens([tokens_of(encode(text), version) for text, version in steps])
    assert [tokens.weight_version for tokens in merged] == ["0", "1"]
    sample = Sample(0, SamplingParams(stop=stop), llm.intake.tokenizer)
    for tokens in merged:
        if sample.output.finish_reason is None:
            sample.add(tokens, slice(0, 4), Finish.RUNNING, as_dicts)
    assert sample.output.weight_versions == runs == sample.take_delta(0).weight_versions
