"""Runs a call's rounds on either front door, tokenising later batches while earlier ones run."""

import asyncio
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from ramet.front.job import Job
from ramet.rerank.rounds import Batch, Rounds

if TYPE_CHECKING:
    from ramet.async_llm import AsyncLLM
    from ramet.llm import LLM

_BATCHES_AHEAD = 4  # More than one step can use. Taking more would delay the first step.
_ENOUGH_WAITING = 256  # Prompts: more than a step takes.


def run_blocking(llm: "LLM", rounds: Rounds) -> None:
    builder = ThreadPoolExecutor(1, "ramet-rerank")  # The tokenizer fans out to its own threads.
    building: deque[tuple[Batch, Future[Job[Any]]]] = deque()
    running: dict[Job[Any], Batch] = {}

    def feed(idle: bool) -> list[Job[Any]] | None:
        for job in [job for job in running if job.done]:
            rounds.settle(running.pop(job), job)
        while len(building) < _BATCHES_AHEAD and (batch := rounds.take()):
            building.append((batch, builder.submit(rounds.ask, batch.questions)))
        ready: list[Job[Any]] = []
        # Waits for them, since batches that depended on timing would round differently in each run.
        wanted = 1 if idle else 2 * (llm.stats().waiting_requests < _ENOUGH_WAITING)
        while building and len(ready) < wanted:
            batch, future = building.popleft()
            ready.append(future.result())
            running[ready[-1]] = batch
        return ready if running or building else None

    try:
        llm.run(feed)
    finally:
        builder.shutdown(cancel_futures=True)


async def run_async(llm: "AsyncLLM", rounds: Rounds) -> None:
    building = asyncio.Lock()  # Keeps batches in order, and leaves threads for other callers.
    running: dict[asyncio.Task[Job[Any]], Batch] = {}

    async def answer(batch: Batch) -> Job[Any]:
        async with building:
            job = await asyncio.to_thread(rounds.ask, batch.questions)
        await llm.run(lambda: job)
        return job

    try:
        while True:
            while batch := rounds.take():
                running[asyncio.create_task(answer(batch))] = batch
            if not running:
                return
            done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                rounds.settle(running.pop(task), task.result())
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
