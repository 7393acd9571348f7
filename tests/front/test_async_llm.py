"""`AsyncLLM`: the same results as `LLM`, streams, aborts, failure and shutdown."""

import asyncio
import random
import subprocess
import sys
import threading

import numpy as np
import pytest

from ramet import AsyncLLM, EngineError, InvalidInputError, SamplingParams
from ramet.engine.core import Engine

SEEDED = SamplingParams(max_tokens=24, seed=1, ignore_eos=True)
LONG = SEEDED.replace(max_tokens=500)


@pytest.fixture(scope="module")
def llm(byte_folder):
    """Shared, so each test also shows that it serves one event loop after another."""
    with AsyncLLM(byte_folder, dtype="float32", device="cpu", kv_cache_tokens=8192) as llm:
        yield llm


async def read(stream):
    return [delta async for delta in stream]


async def until(llm, condition):
    while not condition(stats := await llm.stats()):
        await asyncio.sleep(0)
    return stats


def is_idle(stats):
    return stats.running_requests == stats.waiting_requests == stats.held_slots == 0


def ramet_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("ramet")}


def test_results_equal_the_blocking_ones(llm, byte_llm):
    conversation = [{"role": "user", "content": "hello"}]

    async def calls():
        await llm.reset_prefix_cache()
        return await asyncio.gather(
            llm.generate(["a", "b"], SEEDED),
            llm.chat(conversation, SEEDED),
            read(llm.stream_chat(conversation, SEEDED)),
            llm.score_labels(["a", "b"], [3, 4]),
            llm.score_continuations("a", "bc"),
            llm.generate([]),
        )

    generated, (chatted,), deltas, labels, (continued,), nothing = asyncio.run(calls())
    assert [r.outputs for r in generated] == [
        r.outputs for r in byte_llm.generate(["a", "b"], SEEDED)
    ]
    expected = byte_llm.chat(conversation, SEEDED)[0].outputs
    assert chatted.outputs == deltas[-1].request.outputs == expected
    expected = byte_llm.score_labels(["a", "b"], [3, 4])
    np.testing.assert_allclose(labels.logprobs, expected.logprobs, atol=1e-4)
    np.testing.assert_allclose(continued, byte_llm.score_continuations("a", "bc")[0], atol=1e-4)
    assert nothing == []


def test_streamed_text_equals_the_text_decoded_at_once(llm, byte_llm):
    tokenizer, rng = byte_llm.get_tokenizer(), random.Random(0)
    allowed = tokenizer.encode("xyé東")  # Sampled bytes make both whole and broken characters.
    cases = [
        SamplingParams(
            n=2,
            seed=seed,
            temperature=5,
            max_tokens=40,
            ignore_eos=True,
            logprobs=0,
            allowed_token_ids=allowed,
            stop=rng.sample(["xy", "é", "xéy", "東", "yyx"], k=seed % 3),
            include_stop_str_in_output=rng.random() < 0.5,
        )
        for seed in range(24)
    ]

    async def streams():
        return await asyncio.gather(*(read(llm.stream("a", params)) for params in cases))

    results = byte_llm.generate(["a"] * len(cases), cases)
    for params, result, deltas in zip(cases, results, asyncio.run(streams()), strict=True):
        for output in result.outputs:
            own = [delta for delta in deltas if delta.index == output.index]
            expected = tokenizer.decode(output.token_ids)
            if output.stop_reason and not params.include_stop_str_in_output:
                expected = expected[: expected.index(output.stop_reason)]
            assert "".join(delta.text for delta in own) == output.text == expected
            assert [token for delta in own for token in delta.token_ids] == output.token_ids
            logprobs = [value for delta in own for value in delta.token_logprobs]
            assert logprobs == pytest.approx(output.token_logprobs, abs=1e-4)
            reasons = [delta.finish_reason for delta in own]
            assert reasons == [None] * (len(own) - 1) + [output.finish_reason]
    outputs = [output for result in results for output in result.outputs]
    assert {"é", "xy", None} <= {output.stop_reason for output in outputs}
    assert any("é" in output.text for output in outputs)


def test_a_slow_reader_gets_one_delta_and_stalls_no_one(llm):
    async def scenario():
        stream = llm.stream("a", SEEDED.replace(max_tokens=100))
        first = await anext(stream)
        await llm.generate("b", SEEDED)
        await until(llm, is_idle)
        return first, await read(stream)

    first, (rest,) = asyncio.run(scenario())
    assert len(first.token_ids) + len(rest.token_ids) == 100


@pytest.mark.parametrize("started", [True, False])
def test_abort_ends_a_stream_with_what_it_has(llm, started):
    async def scenario():
        stream = llm.stream("a", LONG.replace(n=2), request_id="x")
        first = asyncio.ensure_future(anext(stream))
        await (first if started else asyncio.sleep(0))
        with pytest.raises(InvalidInputError, match="'x' is in use"):
            await anext(llm.stream("b", request_id="x"))
        await llm.abort("x")
        await llm.abort("unknown")
        deltas = [await first, *await read(stream)]
        assert is_idle(await llm.stats())
        return deltas

    deltas = asyncio.run(scenario())
    for output in deltas[-1].request.outputs:
        assert output.finish_reason == "abort"
        assert len(output.token_ids) < 500
        assert output.text == "".join(d.text for d in deltas if d.index == output.index)


def test_cancelling_a_call_or_dropping_a_stream_frees_its_slots(llm):
    async def scenario():
        before = await llm.stats()
        task = asyncio.create_task(llm.generate(["a", "b"], LONG))
        await until(llm, lambda stats: stats.running_requests == 2)
        task.cancel()
        async for _ in llm.stream("c", LONG):
            break
        after = await until(llm, is_idle)
        return after.generated_tokens - before.generated_tokens

    assert 0 < asyncio.run(scenario()) < 500


def test_sampling_overrides_stay_within_their_task(llm):
    async def size_with(max_tokens):
        with llm.sampling(max_tokens=max_tokens, ignore_eos=True):
            await asyncio.sleep(0)
            return len((await llm.generate("a"))[0].outputs[0].token_ids)

    async def scenario():
        return await asyncio.gather(size_with(2), size_with(5))

    assert asyncio.run(scenario()) == [2, 5]


def test_a_refused_request_leaves_the_others_running(llm):
    async def scenario():
        calls = llm.generate("a", SEEDED), llm.generate([[999]]), read(llm.stream(""))
        return await asyncio.gather(*calls, return_exceptions=True)

    (result,), *errors = asyncio.run(scenario())
    assert result.outputs[0].finish_reason == "length"
    assert [type(error) for error in errors] == [InvalidInputError] * 2


@pytest.mark.parametrize("message", ["the engine failed: MemoryError: no room", "is closed"])
def test_every_request_fails_when_the_engine_ends(byte_folder, monkeypatch, message):
    threads_before = ramet_threads()

    def broken_step(*arguments):
        raise MemoryError("no room")

    async def scenario():
        async with AsyncLLM(byte_folder) as llm:
            calls = llm.generate("a", LONG), read(llm.stream("b", LONG))
            outcomes = asyncio.gather(*calls, return_exceptions=True)
            await until(llm, lambda stats: stats.running_requests == 2)
            if message == "is closed":
                llm.close()
            else:
                monkeypatch.setattr(Engine, "step", broken_step)
            errors = await outcomes
            later = llm.generate("c"), llm.stats()
            return errors + await asyncio.gather(*later, return_exceptions=True)

    errors = asyncio.run(scenario())
    assert [type(error) for error in errors] == [EngineError] * 4
    assert all(message in str(error) for error in errors)
    assert ramet_threads() == threads_before


def test_an_engine_that_is_left_running_lets_the_interpreter_exit(tiny_folder):
    script = f"""
import asyncio, ramet
llm = ramet.AsyncLLM({str(tiny_folder)!r})
stream = llm.stream([1], ramet.SamplingParams(n=64, ignore_eos=True, detokenize=False))
print(asyncio.new_event_loop().run_until_complete(anext(stream)).index)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (0, "0\n"), process.stderr


def test_a_horizon_function_that_raises_fails_only_its_request(tiny_folder):
    def horizon(request, length):
        return length // (request.params.seed - 1)

    async def run_both(llm):
        each = (SamplingParams(**same_token, seed=seed) for seed in (1, 2))
        calls = (llm.generate([3] * 8, params) for params in each)
        return await asyncio.gather(*calls, return_exceptions=True)

    same_token = {"max_tokens": 8, "allowed_token_ids": [3], "detokenize": False}
    config = {"method": "suffix", "horizon": horizon}
    with AsyncLLM(tiny_folder, device="cpu", kv_cache_tokens=256, speculative_config=config) as llm:
        failure, (result,) = asyncio.run(run_both(llm))
    assert isinstance(failure, EngineError) and "ZeroDivisionError" in str(failure)
    assert result.outputs[0].token_ids == [3] * 8
