"""Starts a pool of engines on Ray."""

import os
from typing import Any

import ray
from pydantic import PositiveFloat, PositiveInt
from ray.util.placement_group import PlacementGroup

from ramet.api.errors import EngineError, InvalidInputError
from ramet.api.options import EngineOptions
from ramet.api.sampling import SamplingParams
from ramet.api.settings import Settings
from ramet.cluster.placement import Placement, describe, with_absolute_paths
from ramet.cluster.ranks import RankActor, RayRanks, Seat, device_of
from ramet.front.checks import check_params_type
from ramet.rollout.engine_actor import EngineActor
from ramet.rollout.pool import EnginePool
from ramet.rollout.replica import Replica, ask
from ramet.rollout.replies import collect

# Requests that wait out a pause must never use up the calls that `resume` needs.
_CALLS_AT_ONCE = 1_000_000


class _PoolSettings(Settings):
    num_engines: PositiveInt
    cpus_per_worker: PositiveFloat
    placement_timeout: PositiveFloat


def create_engines(
    model: str | os.PathLike[str],
    num_engines: int = 1,
    tensor_parallel_size: int = 1,
    seed: int | None = None,
    shared_pg: PlacementGroup | None = None,
    enable_sleep: bool = False,
    *,
    sampling_params: SamplingParams | None = None,
    cpus_per_worker: float = 1,
    placement_timeout: float = 180,
    **engine_options: Any,
) -> EnginePool:
    """Returns once all have loaded. `engine_options` are the fields of `EngineOptions`.

    Each rank takes a bundle of a new packed placement group or, at 0.2 GPU, of `shared_pg`.
    Engine i gets `seed + i`. With `enable_sleep` they start asleep, with their weights on the host.
    """
    settings = _PoolSettings(
        num_engines=num_engines,
        cpus_per_worker=cpus_per_worker,
        placement_timeout=placement_timeout,
    )
    named: dict[str, Any] = {"model": model, "tensor_parallel_size": tensor_parallel_size}
    options = with_absolute_paths(EngineOptions(**named, seed=seed, **engine_options))
    if overridden := options.model_fields_set & {"data_parallel_rank", "data_parallel_size"}:
        raise InvalidInputError(f"create_engines sets {max(overridden)} itself; give num_engines")
    defaults = SamplingParams() if sampling_params is None else sampling_params
    check_params_type(defaults, "sampling_params")
    if not ray.is_initialized():
        raise EngineError("Ray is not running; ray.init() joins a cluster or starts a local one")

    ranks, timeout = options.tensor_parallel_size, settings.placement_timeout
    workers = settings.num_engines * ranks
    placement = Placement(workers, options.device, settings.cpus_per_worker, shared_pg, timeout)
    actors: list[Any] = []
    try:
        engine_class: Any = ray.remote(EngineActor)
        rank_class: Any = ray.remote(RankActor)
        for worker in range(workers):
            place = placement.actor_options(worker)
            if worker % ranks:
                actors.append(rank_class.options(**place).remote())
            else:
                actors.append(
                    engine_class.options(**place, max_concurrency=_CALLS_AT_ONCE).remote()
                )
        seats = _await_seats(actors, ranks, placement, timeout)
        replicas: list[Replica] = []
        starts: dict[str, Any] = {}
        for index, first in enumerate(range(0, workers, ranks)):
            (actor, *others), own = actors[first : first + ranks], seats[first : first + ranks]
            replicas.append(Replica(f"engine {index}", actor, tuple(others), tuple(own)))
            its_options = options.replace(
                device=device_of(own[0], options.device),
                seed=None if options.seed is None else options.seed + index,
                data_parallel_rank=index,
                data_parallel_size=settings.num_engines,
            )
            launcher = RayRanks(others, own)
            starts |= ask(replicas[-1:], "start", its_options, defaults, launcher, enable_sleep)
        limits = min(collect(starts), key=lambda limits: limits.kv_cache_tokens)
        return EnginePool(replicas, limits, defaults, placement)
    except BaseException:
        for actor in actors:
            ray.kill(actor)
        placement.release()
        raise


def _await_seats(actors: list[Any], ranks: int, placement: Placement, timeout: float) -> list[Seat]:
    calls = {
        f"rank {worker % ranks} of engine {worker // ranks}": actor.seat.remote()
        for worker, actor in enumerate(actors)
    }
    _, late = ray.wait(list(calls.values()), num_returns=len(calls), timeout=timeout)
    for worker, (name, call) in enumerate(calls.items()):
        if call in late:
            raise EngineError(
                f"{name} did not start within {timeout:g} s (placement_timeout); it needs "
                f"{describe(placement.needs)} free in bundle {placement.bundles[worker]}"
            )
    return collect(calls)
