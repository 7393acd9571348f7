"""Several engines on Ray, driven as one."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Self, overload

import numpy as np
import ray
import torch

from ramet.api.errors import EngineError, InvalidInputError
from ramet.api.lifecycle import Lifecycle, MemoryTag, PauseMode
from ramet.api.messages import EngineLimits
from ramet.api.results import RequestOutput
from ramet.api.sampling import SamplingParams
from ramet.api.stats import Stats
from ramet.cluster.placement import Placement
from ramet.cluster.sites import site_of
from ramet.engine.weight_sources import WeightSource, normalise
from ramet.front import checks
from ramet.front.garbage import fewer_full_collections
from ramet.front.intake import Params, Priority
from ramet.front.prompts import Prompts, read_prompts
from ramet.rollout.buckets import DEFAULT_BUCKET_BYTES
from ramet.rollout.delivery import Delivery, WeightTransport
from ramet.rollout.packing import Packed, unpack
from ramet.rollout.replica import Replica, ask
from ramet.rollout.replies import Calls, collect, collect_async
from ramet.rollout.routing import Router

_CHARACTERS_PER_TOKEN = 4  # Only to weigh text, which the engines tokenise.


@dataclass(frozen=True, slots=True)
class _Dispatched:
    calls: Calls
    positions: list[int]  # Of the prompts, through the calls in turn.

    def in_order(self, replies: list[Packed]) -> list[RequestOutput]:
        results = list(chain.from_iterable(map(unpack, replies)))
        return [results[place] for place in np.argsort(self.positions).tolist()]


class EnginePool(Sequence[Any]):
    """A sequence of Ray actor handles, made by `create_engines`. Its calls mean what `LLM`'s do.

    A slice is a pool of some of the engines. A pool can be sent to another process, such as a
    trainer's actor; the engines live as long as the process that created them.
    """

    def __init__(
        self,
        replicas: Sequence[Replica],
        limits: EngineLimits,
        sampling_params: SamplingParams,
        placement: Placement | None = None,
    ) -> None:
        self.replicas, self.limits = tuple(replicas), limits
        self.sampling_params = sampling_params
        self._placement = placement
        self._router = Router(len(replicas))
        self._delivery = Delivery(self.replicas)
        self._closed = False

    def __len__(self) -> int:
        return len(self.replicas)

    @overload
    def __getitem__(self, index: int) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> "EnginePool": ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return EnginePool(self.replicas[index], self.limits, self.sampling_params)
        return self.replicas[index].actor

    def colocated(self, device: torch.device | str) -> "EnginePool":
        """The engines whose first rank is on this process's `device`. There may be none."""
        site = site_of(torch.device(device))
        near = [replica for replica in self.replicas if replica.seats[0].site == site]
        return EnginePool(near, self.limits, self.sampling_params)

    def generate(
        self,
        prompts: Prompts,
        sampling_params: Params | None = None,
        *,
        priority: Priority = 0,
        cache_salt: str | None = None,
    ) -> list[RequestOutput]:
        """Results are in the prompts' order. An engine that is paused or asleep is an error."""
        with self._dispatch("generate_now", prompts, sampling_params, priority, cache_salt) as sent:
            return sent.in_order(collect(sent.calls))

    async def generate_async(
        self,
        prompts: Prompts,
        sampling_params: Params | None = None,
        *,
        priority: Priority = 0,
        cache_salt: str | None = None,
    ) -> list[RequestOutput]:
        """Waits out a pause, a sleep or an update. Cancelling it frees its requests."""
        given = prompts, sampling_params, priority, cache_salt
        with self._dispatch("generate_packed", *given) as sent:
            return sent.in_order(await collect_async(sent.calls))

    def update_weights(
        self,
        weights: WeightSource,
        version: str | None = None,
        *,
        transport: WeightTransport = "auto",
        bucket_bytes: int = DEFAULT_BUCKET_BYTES,
    ) -> list[str]:
        """Returns each engine's new version. Every engine must be able to read a folder.

        With "auto", tensors go by IPC to the engines on this process's GPU (or, for CPU engines,
        its host), and by broadcast to the rest.
        """
        self._check_open()
        source = normalise(weights)
        if isinstance(source, Path):
            return self._ask("update_weights", source.absolute(), version)
        return self._delivery.send(source, version, transport, bucket_bytes)

    def pause(self, mode: PauseMode = "keep") -> None:
        self._ask("pause", mode)

    def resume(self) -> None:
        self._ask("resume")

    def sleep(self, level: int = 1) -> None:
        self._ask("sleep", level)

    def wake_up(self, tags: Collection[MemoryTag] | None = None) -> None:
        torch.cuda.empty_cache()  # A colocated engine needs what this trainer has finished with.
        self._ask("wake_up", tags)

    def is_sleeping(self) -> bool:
        """Whether any engine is."""
        return any(state.asleep for state in self.lifecycle())

    def lifecycle(self) -> list[Lifecycle]:
        return self._ask("lifecycle")

    def reset_prefix_cache(self, reset_running_requests: bool = False) -> None:
        self._ask("reset_prefix_cache", reset_running_requests)

    def stats(self) -> list[Stats]:
        return self._ask("stats")

    def shutdown(self) -> None:
        """Ends the engines, and frees their placement group unless it is the trainer's."""
        if self._closed:
            return
        self._closed = True
        self._delivery.close()
        if ray.is_initialized():  # Otherwise Ray has ended them, and must not be started again.
            for replica in self.replicas:
                for actor in (replica.actor, *replica.other_ranks):
                    ray.kill(actor)
            if self._placement:
                self._placement.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _check_open(self) -> None:
        if self._closed:
            raise EngineError("the pool has been shut down")

    def _ask(self, method: str, *arguments: Any) -> list[Any]:
        self._check_open()
        return collect(ask(self.replicas, method, *arguments))

    @contextmanager
    def _dispatch(
        self,
        method: str,
        prompts: Prompts,
        params: Params | None,
        priority: Priority,
        cache_salt: str | None,
    ) -> Iterator[_Dispatched]:
        self._check_open()
        if not self.replicas:
            raise InvalidInputError("this pool has no engines to generate with")
        # Checked here, so that an error counts prompts as the caller does. Text stands as one id.
        limits = self.limits
        ids, texts = read_prompts(prompts, lambda batch: [[0]] * len(batch), limits.vocab_size)
        checks.check_lengths(ids, limits, generating=True)
        params = self.sampling_params if params is None else params
        each = checks.read_params(params, len(ids), limits)
        priorities = checks.read_priorities(priority, len(ids))
        keys = [text or tokens.tobytes() for text, tokens in zip(texts, ids, strict=True)]
        costs = [
            (len(text) // _CHARACTERS_PER_TOKEN if text else len(tokens))
            + own.n * (own.max_tokens or limits.max_model_len)
            for text, tokens, own in zip(texts, ids, each, strict=True)
        ]
        with fewer_full_collections(), self._router.route(keys, costs) as shares:
            calls: dict[str, Any] = {}
            try:
                for engine, share in shares.items():
                    calls |= ask(
                        [self.replicas[engine]],
                        method,
                        share,
                        [texts[at] or ids[at].tolist() for at in share],
                        [each[at] for at in share],
                        priority=[priorities[at] for at in share],
                        cache_salt=cache_salt,
                    )
                yield _Dispatched(calls, list(chain.from_iterable(shares.values())))
            except BaseException:
                for call in calls.values():
                    ray.cancel(call)
                raise
