"""Streams batches from this process through the stages on Ray, a bounded number at a time.

Only this process reads and writes files, so the cluster need not see them.
"""

import asyncio
import logging
from collections.abc import Iterator
from itertools import count
from typing import Any

import pyarrow as pa
import ray
from ray.data.exceptions import ExecutionTimeoutError
from ray.exceptions import RayError

from ramet.api.errors import EngineError, RametError
from ramet.batch.config import ProcessorConfig
from ramet.batch.on_ray.parcels import Parcel, pack, unpack
from ramet.batch.on_ray.pools import (
    add_cpu_stage,
    add_engine_stage,
    batches_per_engine,
    for_workers,
)
from ramet.batch.preparation import Preparer
from ramet.batch.work import Report, Work
from ramet.protocol.rerank_options import RerankOptions

_SPARE_BATCHES = 4  # For each engine, on their way to it and back.


class Shelf:
    """Keeps each batch until it is answered, so that Ray can fetch it again after losing a node."""

    def __init__(self) -> None:
        self._blocks: dict[int, pa.Table | None] = {}
        self._stocked = 0
        self._changed = asyncio.Condition()

    async def swap(self, answered: int | None, number: int, block: pa.Table | None) -> None:
        """A block that is None ends the input."""
        async with self._changed:
            await self._changed.wait_for(lambda: self._stocked == number)
            if answered is not None:
                del self._blocks[answered]
            self._blocks[number], self._stocked = block, number + 1
            self._changed.notify_all()

    async def fetch(self, number: int) -> pa.Table | None:
        async with self._changed:
            await self._changed.wait_for(lambda: self._stocked > number)
            return self._blocks[number] if number in self._blocks else pack(Parcel([]))


class FetchWorker:
    def __init__(self, shelf: Any) -> None:
        self._shelf = shelf

    def __call__(self, start: pa.Table) -> Iterator[pa.Table]:
        for number in count():
            if (block := ray.get(self._shelf.fetch.remote(number))) is None:
                return
            yield block


class PrepareWorker:
    def __init__(self, config: ProcessorConfig, calls: bool) -> None:
        self._prepare: Preparer | None = None
        self._fault: RametError | None = None
        try:
            self._prepare = Preparer(config, calls)
        except RametError as error:
            self._fault = error

    def __call__(self, block: pa.Table) -> pa.Table:
        return pack(*map(self.prepare, unpack(block)))

    def prepare(self, parcel: Parcel) -> Parcel:
        if self._prepare:
            self._prepare(parcel.works)
        parcel.fault = self._fault
        return parcel


def run_batches(
    config: ProcessorConfig,
    reranking: RerankOptions | None,
    batches: Iterator[list[Work]],
    report: Report,
) -> None:
    config = for_workers(config)
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    shelf_class: Any = ray.remote(Shelf)
    shelf = shelf_class.options(num_cpus=0, label_selector=here, max_concurrency=2**20).remote()
    numbers, unanswered = count(), set()

    def restock(answered: int | None) -> None:
        number, works = next(numbers), next(batches, None)
        shelf.swap.remote(answered, number, pack(Parcel(works, number=number)) if works else None)
        if works:
            unanswered.add(number)

    try:
        dataset = add_cpu_stage(_fetching(shelf), config, PrepareWorker, reranking is not None)
        dataset = add_engine_stage(dataset, config, reranking, spare_cpus=0)
        engines = config.concurrency_tuple(static=True)[1]
        for _ in range(engines * (batches_per_engine(config) + _SPARE_BATCHES)):
            restock(None)
        for block in dataset.iter_batches(
            batch_size=None, batch_format="pyarrow", prefetch_batches=0
        ):
            for parcel in unpack(block):
                if parcel.fault:
                    raise parcel.fault
                if parcel.works and parcel.number in unanswered:
                    unanswered.remove(parcel.number)
                    report(parcel.works)
                    restock(parcel.number)
    except (RayError, ExecutionTimeoutError) as error:
        raise EngineError(f"the job failed on Ray: {error}") from None
    finally:
        ray.kill(shelf)


def _fetching(shelf: Any) -> ray.data.Dataset:
    dataset = ray.data.from_arrow(pa.table({"start": [0]}))
    context = dataset.context
    context.target_max_block_size = 1  # Or Ray would hold batches back to fill a block.
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)  # The job reports for itself.
    # As a task, it would be fused with the next stage, which could then use only one actor.
    return dataset.map_batches(
        FetchWorker,
        fn_constructor_args=(shelf,),
        compute=ray.data.ActorPoolStrategy(size=1),
        batch_format="pyarrow",
        num_cpus=0,
    )
