"""The asynchronous front door. Its step loop runs in a thread, and batches all tasks' requests."""

import asyncio
import weakref
from collections.abc import AsyncGenerator, Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ramet.api.chat import ChatOptions, Conversation
from ramet.api.errors import InvalidInputError
from ramet.api.fairness import FairnessStatus, PrefillShare
from ramet.api.lifecycle import Lifecycle, MemoryTag, PauseMode
from ramet.api.messages import EngineLimits
from ramet.api.results import CompletionDelta, LabelScores, RequestOutput
from ramet.api.sampling import SamplingParams
from ramet.api.stats import Stats
from ramet.api.transfer import LinkInfo, Manifest
from ramet.engine.weight_sources import WeightSource
from ramet.front.door import FrontDoor
from ramet.front.engine_process import EngineProcess
from ramet.front.generation import GenerationJob
from ramet.front.handover import Part, parts_of
from ramet.front.intake import Conversations, LabelsOrIds, Params, Priority
from ramet.front.job import Job
from ramet.front.process_transport import ProcessTransport
from ramet.front.prompts import Prompt, Prompts
from ramet.front.switchboard import Switchboard
from ramet.front.thread_transport import ThreadTransport
from ramet.front.transport import Receiver, Transport
from ramet.front.update_guard import UpdateGuard

_INTAKE_THREADS = 4  # So that one long document does not hold up the short prompts behind it.
_DRAIN_POLL_SECONDS = 0.01


@dataclass(slots=True)
class _Stream:
    job: GenerationJob | None = None  # None while its prompt is being tokenised.
    aborted: bool = False


class AsyncLLM(FrontDoor):
    """`LLM` for asyncio, with streaming. Cancelling a call frees its requests.

    The calls that `LLM` has too take the same arguments. None shows progress, whatever `use_tqdm`.
    While the engine is paused, asleep or being updated, requests wait.
    """

    def _start(self) -> tuple[EngineLimits, Path]:
        self._switchboard = Switchboard(self._connect)
        self._intake_threads = ThreadPoolExecutor(_INTAKE_THREADS, "ramet-intake")
        self._streams: dict[object, _Stream] = {}
        transport = self._switchboard.transport
        self._updates = UpdateGuard(
            transport, self.update_owners, self.options.weight_update_timeout
        )
        # Also runs when this object is dropped, or at the interpreter's exit.
        self._close_transport = weakref.finalize(self, transport.close)
        return transport.limits, transport.folder

    def _connect(self, receiver: Receiver) -> Transport:
        return ThreadTransport(self.options, receiver, self._rank_launcher)

    async def generate(
        self,
        prompts: Prompts,
        sampling_params: Params | None = None,
        *,
        use_tqdm: bool = False,
        priority: Priority = 0,
        cache_salt: str | None = None,
    ) -> list[RequestOutput]:
        params = self._or_defaults(sampling_params)
        return await self.run(lambda: self.intake.generate(prompts, params, priority, cache_salt))

    async def chat(
        self,
        messages: Conversations,
        sampling_params: Params | None = None,
        *,
        use_tqdm: bool = False,
        priority: Priority = 0,
        cache_salt: str | None = None,
        **chat_options: Any,
    ) -> list[RequestOutput]:
        params, options = self._or_defaults(sampling_params), ChatOptions(**chat_options)
        return await self.run(
            lambda: self.intake.chat(messages, params, options, priority, cache_salt)
        )

    async def score_labels(
        self,
        prompts: Prompts,
        label_token_ids: LabelsOrIds,
        *,
        use_tqdm: bool = False,
        priority: Priority = 0,
        cache_salt: str | None = None,
    ) -> LabelScores:
        return await self.run(
            lambda: self.intake.score_labels(prompts, label_token_ids, priority, cache_salt)
        )

    async def score_continuations(
        self,
        prompts: Prompts,
        continuations: Prompts,
        *,
        use_tqdm: bool = False,
        priority: Priority = 0,
        cache_salt: str | None = None,
    ) -> list[NDArray[np.float32]]:
        return await self.run(
            lambda: self.intake.score_continuations(prompts, continuations, priority, cache_salt)
        )

    def stream(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        request_id: str | None = None,
        priority: int = 0,
        cache_salt: str | None = None,
    ) -> AsyncGenerator[CompletionDelta, None]:
        """Continues one prompt. It starts at the first read; dropping the stream aborts it."""
        params = self._or_defaults(sampling_params)
        build = partial(self.intake.generate, [prompt], params, priority, cache_salt, stream=True)
        return self._stream(build, request_id)

    def stream_chat(
        self,
        conversation: Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        request_id: str | None = None,
        priority: int = 0,
        cache_salt: str | None = None,
        **chat_options: Any,
    ) -> AsyncGenerator[CompletionDelta, None]:
        """`stream` for one conversation."""
        params, options = self._or_defaults(sampling_params), ChatOptions(**chat_options)
        build = partial(
            self.intake.chat, [conversation], params, options, priority, cache_salt, stream=True
        )
        return self._stream(build, request_id)

    async def abort(self, request_id: str) -> None:
        """Ends a stream's samples with the finish reason "abort". An unknown id is ignored."""
        if (stream := self._streams.get(request_id)) is not None:
            stream.aborted = True
            if stream.job is not None:
                self._switchboard.abort(stream.job)

    async def run[Result](self, build: Callable[[], Job[Result]]) -> Result:
        """Runs the job that `build` makes with `self.intake`. It is called in another thread."""
        return await self.finish(await self.off_loop(build))

    async def finish[Result](self, job: Job[Result]) -> Result:
        """Runs a job that `off_loop` has built."""
        with self._switchboard.running(job):
            await self._switchboard.wait_for_news(job)
        return job.result()

    async def follow(self, job: GenerationJob) -> AsyncGenerator[list[CompletionDelta], None]:
        """Runs a job that was built with `stream=True`, and yields all that is new each time."""
        with self._switchboard.running(job):
            done = False
            while not done:
                deltas, done = await self._switchboard.next_deltas(job)
                yield deltas

    async def off_loop[Built](self, build: Callable[[], Built]) -> Built:
        """Calls `build` in one of the threads that tokenise, so that the event loop goes on."""
        self.check_open()
        grammars = self.intake.grammars
        with self._switchboard.fewer_full_collections:
            building = self._intake_threads.submit(grammars.deferring, build)
            built, checks = await asyncio.wrap_future(building)
        await grammars.passed(checks)
        return built

    def check_open(self) -> None:
        """Raises the `EngineError` that ended the engine, if one has."""
        self._switchboard.check_open()

    async def reset_prefix_cache(self, reset_running_requests: bool = False) -> None:
        await self._call("reset_prefix_cache", reset_running_requests)

    async def update_weights(self, weights: WeightSource, version: str | None = None) -> str:
        """A generator is read in the caller's thread. Cancelling the call interrupts the update."""
        parts = parts_of(weights)
        with self._updates.call(first=True, last=True):
            await self._call("begin_update")
            await self._load(parts)
            return await self._call("finish_update", version)

    async def begin_weight_update(self) -> None:
        with self._updates.call(first=True):
            await self._call("begin_update")

    async def load_weights(self, weights: WeightSource) -> None:
        with self._updates.call():
            await self._load(parts_of(weights))

    async def finish_weight_update(self, version: str | None = None) -> str:
        with self._updates.call(last=True):
            return await self._call("finish_update", version)

    async def abandon_weight_update(self) -> None:
        if self.update_owners.abandoning():
            self._updates.stop_countdown()
            await self._call("abandon_update")

    async def connect_trainer(self, **init_info: Any) -> str:
        return await self._call("connect_trainer", LinkInfo(**init_info))

    async def receive_weights(self, **update_info: Any) -> None:
        with self._updates.call():
            await self._call("receive_weights", Manifest(**update_info))

    async def pause(self, mode: PauseMode = "keep") -> None:
        """With "wait", returns once the earlier requests have ended."""
        await self._call("pause", mode)
        while (await self.lifecycle()).draining:
            await asyncio.sleep(_DRAIN_POLL_SECONDS)

    async def resume(self) -> None:
        await self._call("resume")

    async def sleep(self, level: int = 1) -> None:
        await self._call("sleep", level)

    async def wake_up(self, tags: Collection[MemoryTag] | None = None) -> None:
        await self._call("wake_up", tags)

    async def is_sleeping(self) -> bool:
        return bool((await self.lifecycle()).asleep)

    async def lifecycle(self) -> Lifecycle:
        return await self._call("lifecycle")

    async def stats(self) -> Stats:
        return await self._call("stats")

    async def prefill_fairness(self) -> FairnessStatus:
        return await self._call("prefill_fairness")

    async def set_prefill_fairness(
        self,
        prefill_compute_share: float | str | None = None,
        prefill_compute_half_life: float | str | None = None,
    ) -> FairnessStatus:
        share = PrefillShare().replace(
            prefill_compute_share=prefill_compute_share,
            prefill_compute_half_life=prefill_compute_half_life,
        )
        return await self._call("set_prefill_fairness", share)

    def close(self) -> None:
        """Fails unfinished requests, frees the model and ends every thread."""
        self._updates.stop_countdown()
        self._close_transport()
        self._intake_threads.shutdown()
        self.intake.grammars.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    async def _stream(
        self, build: Callable[[], GenerationJob], request_id: str | None
    ) -> AsyncGenerator[CompletionDelta, None]:
        stream, key = _Stream(), object() if request_id is None else request_id
        if self._streams.setdefault(key, stream) is not stream:
            raise InvalidInputError(f"request_id {request_id!r} is in use")
        try:
            job = await self.off_loop(build)
            with self._switchboard.running(job):
                stream.job = job
                if stream.aborted:
                    self._switchboard.abort(job)
                done = False
                while not done:
                    deltas, done = await self._switchboard.next_deltas(job)
                    for delta in deltas:
                        yield delta
        finally:
            del self._streams[key]

    async def _load(self, parts: Iterator[Part]) -> None:
        for part in parts:
            await self._call("load_weights", part)
            del part  # Before a generator makes the next.

    async def _call(self, method: str, *arguments: Any) -> Any:
        return await asyncio.wrap_future(self._switchboard.transport.call(method, *arguments))


class ProcessLLM(AsyncLLM):
    """Its step loop has a process of its own, which work in this one cannot hold up."""

    def __init__(self, process: EngineProcess) -> None:
        self._process = process
        super().__init__(**process.options.given())

    def _connect(self, receiver: Receiver) -> Transport:
        return ProcessTransport(self._process, receiver)
