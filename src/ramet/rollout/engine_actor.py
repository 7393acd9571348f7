"""An engine as a Ray actor: `AsyncLLM`'s calls, and the receiving ends of weight transfers."""

import asyncio
import re
from typing import Any

import torch
from torch import Tensor

from ramet.api.errors import EngineError, InvalidInputError
from ramet.api.messages import EngineLimits
from ramet.api.options import EngineOptions
from ramet.api.sampling import SamplingParams
from ramet.async_llm import AsyncLLM
from ramet.cluster.ranks import RayRanks, Worker
from ramet.front.garbage import settle_for_good
from ramet.front.generation import GenerationJob
from ramet.rollout.buckets import Piece, Unpacker
from ramet.rollout.ipc import BucketHandle, open_bucket
from ramet.rollout.packing import Packed, as_bytes, pack

_PROMPT_NUMBER = re.compile(r"(?:(?<=^prompt )|(?<=^sampling_params of prompt ))\d+")
_FORWARDED = (
    "generate",
    "chat",
    "score_labels",
    "score_continuations",
    "update_weights",
    "begin_weight_update",
    "load_weights",
    "finish_weight_update",
    "abandon_weight_update",
    "pause",
    "resume",
    "sleep",
    "wake_up",
    "is_sleeping",
    "lifecycle",
    "reset_prefix_cache",
    "stats",
)


def _forwarding(actor_class: type) -> type:
    """Ray offers only the methods that it finds on the class."""

    def forward(name: str) -> Any:
        async def call(self: Any, *arguments: Any, **named: Any) -> Any:
            self._llm.update_owners.name_caller("direct")  # Each call has a task of its own.
            return await getattr(self._llm, name)(*arguments, **named)

        call.__name__ = name
        return call

    for name in _FORWARDED:
        setattr(actor_class, name, forward(name))
    return actor_class


@_forwarding
class EngineActor(Worker):
    _llm: AsyncLLM

    def __init__(self) -> None:
        self._link_name: str | None = None
        self._bucket: tuple[Tensor, Unpacker] | None = None
        self._sender: str | None = None
        self._turn = asyncio.Lock()

    async def start(
        self, options: EngineOptions, defaults: SamplingParams, ranks: RayRanks, asleep: bool
    ) -> EngineLimits:
        """Apart from the constructor, whose errors Ray would report as a death."""
        self._llm = await asyncio.to_thread(
            AsyncLLM, sampling_params=defaults, rank_launcher=ranks, **options.given()
        )
        settle_for_good()
        if asleep:
            await self._llm.sleep(1)
        return self._llm.limits

    async def engine_options(self) -> EngineOptions:
        return self._llm.options

    async def generate_packed(self, positions: list[int], *arguments: Any, **named: Any) -> Packed:
        """`positions` are those of these prompts among all that the pool was given."""

        def build() -> GenerationJob:
            try:
                job = self._llm.intake.generate(*arguments, **named)
            except InvalidInputError as error:
                told = _PROMPT_NUMBER.sub(lambda at: str(positions[int(at[0])]), str(error))
                raise InvalidInputError(told) from None
            job.read_alternatives = as_bytes
            return job

        return pack(await self._llm.run(build))

    async def generate_now(self, *arguments: Any, **named: Any) -> Packed:
        """For a caller that blocks, and so could never end the wait."""
        state = await self._llm.lifecycle()
        if state.asleep or state.paused:
            raise EngineError(state.hold_reason)
        return await self.generate_packed(*arguments, **named)

    async def update_step(self, sender: str, method: str, *arguments: Any) -> Any:
        """Copies of a pool cannot see each other's updates, so the engine keeps them apart.

        The latest to begin takes over, since the sender of an unfinished one may have died.
        """
        self._llm.update_owners.name_caller(sender)  # Apart from direct calls to the actor too.
        async with self._turn:
            if method == "begin_weight_update":
                self._sender, self._bucket = sender, None
            elif sender != self._sender:
                raise EngineError("another call has taken over the update; send one at a time")
            return await getattr(self._llm if method in _FORWARDED else self, method)(*arguments)

    async def link_name(self) -> str | None:
        return self._link_name

    async def join_link(self, name: str, init_info: dict[str, Any]) -> None:
        self._link_name = None
        await self._llm.connect_trainer(**init_info)
        self._link_name = name

    async def receive_weights(self, update_info: dict[str, Any]) -> None:
        await self._llm.receive_weights(**update_info)

    async def open_bucket(self, handle: BucketHandle) -> None:
        self._bucket = open_bucket(handle, torch.device(self._llm.options.device)), Unpacker()

    async def read_bucket(self, pieces: list[Piece]) -> None:
        """Once this returns, the trainer may fill the bucket again."""
        if self._bucket is None:
            raise EngineError("no bucket is open")
        bucket, unpacker = self._bucket
        await self._llm.load_weights(unpacker.unpack(pieces, bucket))

    async def close_bucket(self) -> None:
        self._bucket = None
