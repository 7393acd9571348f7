"""Pauses, sleeps and updates while other tasks generate."""

import asyncio
import functools
import threading

import numpy as np
import pytest
import torch

from ramet import AsyncLLM, EngineError
from ramet.runner.core import Runner
from ramet.runner.parallel import LocalRanks
from support.models import Reference
from support.policies import PARAMS, PROMPTS, assert_same, samples

LONG = PARAMS.replace(max_tokens=400)


def synchronously(test):
    @functools.wraps(test)
    def run(*arguments, **fixtures):
        asyncio.run(test(*arguments, **fixtures))

    return run


@pytest.fixture
def llm(policies, on_cpu):
    with AsyncLLM(policies.old, async_scheduling=True, **on_cpu) as loaded:
        yield loaded


async def started(llm, params=LONG):
    """A call whose requests are all under way."""
    before = (await llm.stats()).generated_tokens
    call = asyncio.create_task(llm.generate(PROMPTS, params))
    while (await llm.stats()).generated_tokens < before + len(PROMPTS):
        pass
    return call


async def held(llm):
    call = asyncio.create_task(llm.generate(PROMPTS, PARAMS))
    while (await llm.stats()).waiting_requests < len(PROMPTS):
        pass
    return call


@synchronously
async def test_every_token_is_from_the_version_that_it_names(llm, policies):
    """Updates and flushes land between the steps of running requests, with and without a pause."""
    references = {age: Reference(getattr(policies, age)) for age in ("old", "new")}
    call = await started(llm)
    for turn, age in enumerate(["new", "old", "new"]):
        await llm.reset_prefix_cache(reset_running_requests=turn == 1)
        if turn:
            await llm.pause()
        await llm.update_weights(iter(getattr(policies, f"{age}_weights").items()), age)
        made = (await llm.stats()).generated_tokens
        await llm.resume()
        while (await llm.stats()).generated_tokens < made + 2 * len(PROMPTS):
            pass
    for prompt, output in zip(PROMPTS, samples(await call), strict=True):
        assert [run.version for run in output.weight_versions] == ["0", "new", "old", "new"]
        ages = [version for version, count in output.weight_versions for _ in range(count)]
        old, new = (each.output_logprobs(prompt, output.token_ids) for each in references.values())
        expected = np.where(np.array(ages) == "new", new, old)
        np.testing.assert_allclose(output.token_logprobs, expected, atol=1e-3)


@synchronously
async def test_each_delta_names_its_own_tokens_versions(llm, policies):
    deltas = []
    async for delta in llm.stream(PROMPTS[0], LONG):
        if not deltas:
            await llm.update_weights(policies.new)
        deltas.append(delta)
        assert sum(run.num_tokens for run in delta.weight_versions) == len(delta.token_ids)
    (whole,) = deltas[-1].request.outputs
    by_token = [v for delta in deltas for v, count in delta.weight_versions for _ in range(count)]
    assert whole.weight_versions == [(version, by_token.count(version)) for version in "01"]


@synchronously
async def test_requests_wait_through_a_sleep_and_an_update(llm, policies, fresh):
    await llm.sleep(2)
    call = await held(llm)
    await llm.wake_up(["weights"])
    await llm.begin_weight_update()
    await llm.wake_up(["kv_cache"])
    await llm.load_weights(policies.new_weights)
    assert not await llm.is_sleeping() and (await llm.stats()).steps == 0
    await llm.finish_weight_update()
    assert_same(await call, fresh["new"])


@synchronously
async def test_an_abort_returns_the_tokens_so_far(llm):
    call = await started(llm)
    await llm.pause("abort")
    for output in samples(await call):
        assert output.finish_reason == "abort"
        assert 0 < len(output.token_ids) == len(output.token_logprobs) < 400


@synchronously
async def test_a_wait_drains_earlier_requests_and_holds_later_ones(llm, fresh):
    earlier = await started(llm, PARAMS.replace(max_tokens=100))
    pausing = asyncio.create_task(llm.pause("wait"))
    later = asyncio.create_task(llm.generate(PROMPTS, PARAMS))
    await pausing
    stats = await llm.stats()
    assert (stats.generated_tokens, stats.running_requests) == (300, 0)
    assert {output.finish_reason for output in samples(await earlier)} == {"length"}
    await llm.resume()
    assert_same(await later, fresh["old"])


@synchronously
async def test_a_generator_runs_in_the_callers_thread_and_may_reuse_a_buffer(llm, policies, fresh):
    def gathered():
        buffer = torch.empty(2**16)
        for name, weight in policies.new_weights.items():
            assert threading.current_thread() is threading.main_thread()
            yield name, buffer[: weight.numel()].view(weight.shape).copy_(weight)

    await llm.update_weights(gathered())
    assert_same(await llm.generate(PROMPTS, PARAMS), fresh["new"])


@synchronously
async def test_a_cancelled_update_fails_the_requests_that_waited_for_it(llm, policies):
    def cancelled():
        for count, pair in enumerate(policies.new_weights.items()):
            if count == 3:
                update.cancel()
            yield pair

    call = await started(llm)
    update = asyncio.create_task(llm.update_weights(cancelled()))
    with pytest.raises(EngineError, match="no whole set of weights"):
        await call
    assert update.cancelled() and not (await llm.lifecycle()).updating


@synchronously
async def test_two_updates_never_interleave(llm, policies, fresh):
    first, second = await asyncio.gather(
        llm.update_weights(iter(policies.new_weights.items())),
        llm.update_weights(iter(policies.old_weights.items())),
        return_exceptions=True,
    )
    assert first == "1" and "another call is updating" in str(second)
    assert_same(await llm.generate(PROMPTS, PARAMS), fresh["new"])


@pytest.mark.parametrize("tidies_first", [False, True])
@synchronously
async def test_a_task_cannot_add_to_an_update_that_took_over(llm, policies, fresh, tidies_first):
    async def take_over():
        if tidies_first:
            await llm.abandon_weight_update()
        await llm.begin_weight_update()
        await llm.load_weights(policies.new_weights)

    await llm.begin_weight_update()
    helper = asyncio.create_task(take_over())
    await helper
    for call in (llm.load_weights(policies.old), llm.finish_weight_update("earlier")):
        with pytest.raises(EngineError, match="another call has taken over"):
            await call
    await llm.abandon_weight_update()
    await asyncio.create_task(llm.finish_weight_update(), context=helper.get_context())
    assert_same(await llm.generate(PROMPTS, PARAMS), fresh["new"])


@pytest.mark.parametrize("mode", ["abort", "wait"])
@synchronously
async def test_a_pause_holds_a_call_that_is_still_being_tokenised(llm, fresh, mode):
    paused = threading.Event()

    def slowly():
        assert paused.wait(30)
        return llm.intake.generate(PROMPTS, PARAMS)

    call = asyncio.create_task(llm.run(slowly))
    await asyncio.sleep(0)
    await llm.pause(mode)
    paused.set()
    assert not (await asyncio.wait([call], timeout=0.05))[0]
    await llm.resume()
    assert_same(await call, fresh["old"])


@pytest.mark.parametrize("update_first", [False, True])
@synchronously
async def test_a_wait_outlasts_an_update(llm, policies, update_first):
    call = await started(llm, PARAMS.replace(max_tokens=60))
    steps = [llm.pause("wait"), llm.begin_weight_update()]
    tasks = list(map(asyncio.create_task, steps[::-1] if update_first else steps))
    await tasks[not update_first]
    await llm.load_weights(policies.new)
    await llm.finish_weight_update()
    await asyncio.gather(*tasks)
    assert (await llm.stats()).generated_tokens == 60 * len(PROMPTS)
    await call


@synchronously
async def test_a_rank_that_dies_in_a_sleep_fails_the_requests_that_wait(llm, monkeypatch):
    def dead(runner):
        raise EngineError("a rank died")

    await llm.sleep()
    call = await held(llm)
    monkeypatch.setattr(Runner, "check_ranks", dead)
    for waiting in (llm.stats(), call):
        with pytest.raises(EngineError, match="a rank died"):
            await waiting


def test_a_given_launcher_starts_the_ranks(policies, on_cpu):
    class Full(LocalRanks):
        def start(self, ticket):
            raise EngineError(f"no room for rank {ticket.rank}")

    with pytest.raises(EngineError, match="no room for rank 1"):
        AsyncLLM(policies.old, rank_launcher=Full(), tensor_parallel_size=2, **on_cpu)


@pytest.mark.gpu
@synchronously
async def test_tensors_that_the_callers_stream_has_yet_to_compute_are_waited_for(policies):
    def late():
        for name, weight in weights.items():
            tensor = torch.zeros_like(weight)
            torch.cuda._sleep(10**7)
            yield name, tensor.copy_(weight)

    options = {"device": "cuda", "dtype": "bfloat16", "kv_cache_tokens": 2048}
    async with AsyncLLM(policies.new, **options) as llm:
        expected = await llm.generate(PROMPTS, PARAMS)
        await llm.update_weights(policies.old)
        weights = {name: weight.cuda() for name, weight in policies.new_weights.items()}
        with torch.cuda.stream(torch.cuda.Stream()):
            await llm.update_weights(late())
        assert_same(await llm.generate(PROMPTS, PARAMS), expected)


@synchronously
async def test_a_trainer_that_never_finishes_holds_requests_only_for_a_while(policies, on_cpu):
    with AsyncLLM(policies.old, weight_update_timeout=0.2, **on_cpu) as llm:
        await llm.begin_weight_update()
        await llm.load_weights(list(policies.new_weights.items())[:3])
        with pytest.raises(EngineError, match="no whole set of weights"):
            await llm.generate(PROMPTS, PARAMS)
        with pytest.raises(EngineError, match=r"no call for 0\.2 s \(weight_update_timeout"):
            await llm.finish_weight_update()
