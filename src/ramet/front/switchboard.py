"""Connects the tasks that wait for jobs with a step loop that runs elsewhere."""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ramet.api.errors import EngineError
from ramet.api.messages import StepOutput
from ramet.api.results import CompletionDelta
from ramet.front.collector import Collector
from ramet.front.garbage import FewerFullCollections
from ramet.front.generation import GenerationJob
from ramet.front.job import Job
from ramet.front.transport import Receiver, Transport


class Switchboard:
    """Results are put together in the transport's thread, so no event loop can hold them up.

    Tasks may belong to any number of event loops. Each loop is woken at most once a step.
    """

    def __init__(self, connect: Callable[[Receiver], Transport]) -> None:
        self._lock = threading.RLock()  # A task that is garbage collected may abort under it.
        self._collector = Collector()
        self._waiting: dict[Job[Any], asyncio.Future[None]] = {}
        self._ended: EngineError | None = None
        self.fewer_full_collections = FewerFullCollections()
        self.transport = connect(self)

    def check_open(self) -> None:
        if self._ended is not None:
            raise EngineError(*self._ended.args) from self._ended.__cause__

    @contextmanager
    def running(self, job: Job[Any]) -> Iterator[None]:
        """Starts the job, and aborts whatever is left of it when the block is left."""
        with self._lock:
            self.check_open()
            self._collector.add(job)
            self._send()
        try:
            with self.fewer_full_collections:
                yield
        finally:
            if not job.done:
                self.abort(job, EngineError("the caller has gone"))

    def abort(self, job: Job[Any], error: EngineError | None = None) -> None:
        with self._lock:
            self._collector.abort(job, error)
            self._send()
            self._wake([job])

    async def wait_for_news(self, job: Job[Any]) -> None:
        with self._lock:
            if job.has_news:
                return
            news = self._waiting[job] = asyncio.get_running_loop().create_future()
        await news

    async def next_deltas(self, job: GenerationJob) -> tuple[list[CompletionDelta], bool]:
        """Waits for a streamed job's next deltas. Also returns whether they are its last."""
        await self.wait_for_news(job)
        with self._lock:
            return job.take_deltas(), job.done

    def receive(self, output: StepOutput) -> None:
        with self._lock:
            changed = self._collector.receive(output)
            self._send()
            self._wake(changed)

    def fail(self, error: EngineError) -> None:
        with self._lock:
            self._ended = error
            self._collector.drop_all(error)
            self._wake(list(self._waiting))

    def _send(self) -> None:
        if self._collector.has_input:
            self.transport.send(self._collector.take_input())

    def _wake(self, jobs: Iterable[Job[Any]]) -> None:
        by_loop = defaultdict(list)
        for job in jobs:
            if job.has_news and (news := self._waiting.pop(job, None)) is not None:
                by_loop[news.get_loop()].append(news)
        for loop, futures in by_loop.items():
            with suppress(RuntimeError):  # The loop was closed while its task waited.
                loop.call_soon_threadsafe(_resolve, futures)


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.cancelled():
            future.set_result(None)
