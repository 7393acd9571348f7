"""`LLM`: results, settings, interruption and threads."""

import asyncio
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from ramet import LLM, EngineError, SamplingParams
from ramet.engine.core import Engine
from ramet.front.collector import Collector

SEEDED = SamplingParams(max_tokens=24, seed=1, ignore_eos=True)


@pytest.fixture(scope="module")
def reference_logits(tiny_folder):
    model = AutoModelForCausalLM.from_pretrained(tiny_folder, dtype=torch.float32)
    return torch.inference_mode()(lambda ids: model(torch.tensor([ids])).logits[0])


def ids_of(results):
    return [output.token_ids for result in results for output in result.outputs]


def is_idle(stats):
    return stats.running_requests == stats.waiting_requests == stats.held_slots == 0


def test_every_form_of_prompt_gives_the_same_result(byte_llm):
    (expected,) = byte_llm.generate("a ramet", SEEDED)
    ids = byte_llm.get_tokenizer().encode("a ramet")
    assert (expected.prompt, expected.prompt_token_ids) == ("a ramet", ids)
    forms = [ids, tuple(ids), np.array(ids), torch.tensor(ids), list(np.array(ids))]
    forms += [{"prompt_token_ids": ids}, {"prompt": "a ramet"}]
    batches = [*forms, forms, iter(forms), np.array([ids, ids]), torch.tensor([ids])]
    results = [result for batch in batches for result in byte_llm.generate(batch, SEEDED)]
    assert len(results) == 3 * len(forms) + 3
    assert all(r.prompt_token_ids == ids and r.outputs == expected.outputs for r in results)
    assert byte_llm.generate([]) == []


def test_vllms_habits_work_or_name_the_way(byte_llm):
    (output,) = byte_llm.generate("a", SEEDED.replace(logprobs=0))[0].outputs
    assert output.cumulative_logprob == pytest.approx(sum(output.token_logprobs))
    with pytest.raises(ValueError, match=r"replace\(max_tokens="):
        SEEDED.max_tokens = 6


def test_logprobs_belong_to_their_tokens(byte_llm, reference_logits):
    prompts = [[7], list(range(3, 40)), [9, 8, 7]]
    wanted = [(2, 1), (0, 3), (4, 0)]
    params = [SEEDED.replace(n=2, logprobs=a, prompt_logprobs=b) for a, b in wanted]
    for result, (top, prompt_top) in zip(byte_llm.generate(prompts, params), wanted, strict=True):
        assert [output.index for output in result.outputs] == [0, 1]
        assert result.outputs[0].token_ids != result.outputs[1].token_ids
        assert result.prompt_logprobs[0] is None
        for output in result.outputs:
            ids = result.prompt_token_ids + output.token_ids
            expected = reference_logits(ids)[:-1].log_softmax(-1)
            chosen = expected[range(len(ids) - 1), ids[1:]].tolist()
            found = result.prompt_logprobs[1:] + output.token_logprobs
            assert found == pytest.approx(chosen, abs=1e-3)

            split = len(result.prompt_token_ids) - 1
            prompt_tops = result.prompt_top_logprobs and result.prompt_top_logprobs[1:]
            check_alternatives(prompt_tops, expected[:split], prompt_top)
            check_alternatives(output.top_logprobs, expected[split:], top)


def check_alternatives(found, logprobs, count):
    if count == 0:
        assert found is None
        return
    for position, values, ids in zip(found, *logprobs.topk(count), strict=True):
        assert list(position) == ids.tolist()
        assert list(position.values()) == pytest.approx(values.tolist(), abs=1e-3)


def test_label_and_continuation_scores(byte_llm, reference_logits):
    prompts, labels = [[5, 6, 7], [5], [5, 6, 7], list(range(200))], [9, 3, 255]
    scores = byte_llm.score_labels(prompts, labels)
    logits = torch.stack([reference_logits(prompt)[-1] for prompt in prompts])
    assert scores.logits.dtype == scores.logprobs.dtype == np.float32
    np.testing.assert_allclose(scores.logits, logits[:, labels], atol=1e-3)
    np.testing.assert_allclose(scores.logprobs, logits.log_softmax(-1)[:, labels], atol=1e-3)
    assert byte_llm.score_labels([], labels).logits.shape == (0, 3)

    tails = [[1], [6, 7], [4, 4, 4], list(range(100))]
    found = byte_llm.score_continuations(prompts, tails)
    for prompt, tail, logprobs in zip(prompts, tails, found, strict=True):
        expected = reference_logits(prompt + tail)[len(prompt) - 1 : -1].log_softmax(-1)
        np.testing.assert_allclose(logprobs, expected[range(len(tail)), tail], atol=1e-3)


def test_stops_trim_text_ids_and_logprobs_together(byte_llm):
    letters = byte_llm.get_tokenizer().encode("uvwxyz")
    params = SEEDED.replace(max_tokens=400, logprobs=1, allowed_token_ids=letters)
    (whole,) = byte_llm.generate("a", params)[0].outputs
    assert (whole.finish_reason, whole.stop_reason) == ("length", None)

    def stopped(**changes):
        (output,) = byte_llm.generate("a", params.replace(**changes))[0].outputs
        size = len(output.token_ids)
        assert output.finish_reason == "stop"
        assert output.token_ids == whole.token_ids[:size]
        assert output.token_logprobs == pytest.approx(whole.token_logprobs[:size], abs=1e-4)
        assert len(output.top_logprobs) == size
        return output.text, size, output.stop_reason

    stop = whole.text[10:12]
    at, before = whole.text.index(stop), byte_llm.stats().generated_tokens
    assert stopped(stop=stop) == (whole.text[:at], at + 2, stop)
    assert byte_llm.stats().generated_tokens - before < 20
    assert stopped(stop=stop, include_stop_str_in_output=True)[0] == whole.text[: at + 2]
    later = whole.text.index(stop, at + 1)
    assert stopped(stop=stop, min_tokens=at + 2) == (whole.text[:later], later + 2, stop)

    token = whole.token_ids[5]
    at = whole.token_ids.index(token)
    assert stopped(stop_token_ids=[token]) == (whole.text[:at], at + 1, token)
    kept = stopped(stop_token_ids=[token], include_stop_str_in_output=True)
    assert kept[0] == whole.text[: at + 1]
    assert is_idle(byte_llm.stats())


def test_cached_tokens_follow_the_salt_and_a_reset(byte_llm):
    def cached(**keywords):
        return byte_llm.generate([[4] * 50], SEEDED.replace(n=2), **keywords)[0].num_cached_tokens

    byte_llm.reset_prefix_cache()
    assert cached() == 0
    assert cached() >= 49
    assert cached(cache_salt="other") == 0
    byte_llm.reset_prefix_cache()
    assert cached() == 0


def test_default_settings_are_overridden_and_restored(byte_folder):
    with LLM(byte_folder, SEEDED) as llm:
        with pytest.raises(KeyError), llm.sampling(max_tokens=3), llm.sampling(n=2):
            assert [len(ids) for ids in ids_of(llm.generate("a"))] == [3, 3]
            assert len(ids_of(llm.generate("a", SEEDED))[0]) == 24
            raise KeyError
        assert [len(ids) for ids in ids_of(llm.generate("a"))] == [24]


def test_chat_takes_one_conversation_or_many(byte_llm):
    conversation = [{"role": "user", "content": "hello"}]
    expected = byte_llm.generate("user: hello", SEEDED)[0]
    results = byte_llm.chat(conversation, SEEDED) + byte_llm.chat([conversation] * 2, SEEDED)
    assert [(r.prompt, r.outputs) for r in results] == [(expected.prompt, expected.outputs)] * 3


def test_the_callers_tokenizer_is_their_own(byte_llm):
    byte_llm.get_tokenizer()("some words", truncation=True, max_length=2)
    assert len(byte_llm.generate("some words", SEEDED)[0].prompt_token_ids) == 10


@pytest.mark.parametrize(("owner", "method"), [(Engine, "step"), (Collector, "receive")])
def test_usable_after_ctrl_c(byte_llm, monkeypatch, owner, method):
    expected = ids_of(byte_llm.generate(["a", "b"], SEEDED))
    real, calls = getattr(owner, method), iter(range(3))

    def interrupted(*arguments):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return real(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, method, interrupted)
        byte_llm.generate(["a", "b", "c"], SEEDED)
    assert is_idle(byte_llm.stats())
    assert ids_of(byte_llm.generate(["a", "b"], SEEDED)) == expected


def test_works_from_threads_and_inside_an_event_loop(byte_llm):
    prompts = ["one", "two", "three", "four"]
    expected = ids_of(byte_llm.generate(prompts, SEEDED))
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda prompt: ids_of(byte_llm.generate(prompt, SEEDED))[0], prompts)
        assert list(found) == expected

    async def notebook_cell():
        return byte_llm.generate(prompts, SEEDED)

    assert ids_of(asyncio.run(notebook_cell())) == expected


def test_a_feed_adds_jobs_while_others_run(byte_llm):
    first = byte_llm.intake.generate("a", SEEDED)
    second = byte_llm.intake.score_labels("b", [1, 2])
    batches, idle_calls = iter([[first], [], [second]]), []

    def feed(idle):
        idle_calls.append(idle)
        return next(batches, None)

    byte_llm.run(feed)
    assert idle_calls == [True, False, False, False]
    assert ids_of(first.result()) == ids_of(byte_llm.generate("a", SEEDED))
    expected = byte_llm.score_labels("b", [1, 2])
    np.testing.assert_allclose(second.result().logits, expected.logits, atol=1e-4)


def test_progress_shows_only_on_a_terminal(byte_llm, capsys, monkeypatch):
    byte_llm.generate(["a", "b"], SEEDED)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    byte_llm.generate(["a", "b"], SEEDED, use_tqdm=False)
    assert capsys.readouterr().err == ""
    byte_llm.generate(["a", "b"], SEEDED)
    assert "0/2" in capsys.readouterr().err


def test_overflow_is_an_error_that_names_the_fix(byte_folder, tmp_path):
    folder = shutil.copytree(byte_folder, tmp_path / "model")
    for path in folder.glob("*.safetensors"):
        weights = {name: weight * 1e4 for name, weight in load_file(path).items()}
        save_file(weights, path)
    with LLM(folder, dtype="float16", device="cpu") as llm:
        with pytest.raises(EngineError, match=r"overflowed.*bfloat16"):
            llm.generate(["a", "bc"], SEEDED)
        with pytest.raises(EngineError, match="overflowed"):
            llm.score_labels("abc", [1])
        assert is_idle(llm.stats())
