"""Finds each engine's ranks their bundles in a Ray placement group."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ramet.api.errors import EngineError, InvalidInputError
from ramet.api.options import ModelOptions
from ramet.api.settings import Settings

COLOCATED_SHARE = 0.2  # Of a GPU and of a CPU. Ray only counts it, and limits no memory.


class Placement:
    """One bundle for each worker: in a new packed group, or in the trainer's."""

    def __init__(
        self,
        workers: int,
        device: str,
        cpus_per_worker: float,
        shared: PlacementGroup | None,
        timeout: float,
    ) -> None:
        _check_device(device)
        self.owned = shared is None
        if shared is None:
            self.needs = worker_needs(device, cpus_per_worker)
            self.group = ray.util.placement_group([self.needs] * workers, strategy="PACK")
        else:
            self.needs, self.group = _share_of(shared, workers, device), shared
        try:
            if not self.group.wait(timeout):
                raise EngineError(
                    f"Ray could not place the engines within {timeout:g} s (placement_timeout): "
                    + _shortfall(self.group.bundle_specs)
                )
        except BaseException:
            self.release()
            raise
        self.bundles = list(range(workers))
        if self.owned:  # Packing does not make a node's bundles consecutive.
            nodes = ray.util.placement_group_table(self.group)["bundles_to_node_id"]
            sizes = Counter(nodes.values())
            self.bundles.sort(key=lambda bundle: (-sizes[nodes[bundle]], nodes[bundle]))

    def actor_options(self, worker: int) -> dict[str, Any]:
        return {
            "num_cpus": self.needs.get("CPU", 0),
            "num_gpus": self.needs.get("GPU", 0),
            "scheduling_strategy": PlacementGroupSchedulingStrategy(
                self.group, placement_group_bundle_index=self.bundles[worker]
            ),
        }

    def release(self) -> None:
        if self.owned:
            ray.util.remove_placement_group(self.group)


def worker_needs(device: str, cpus: float) -> dict[str, float]:
    """What Ray must reserve for one engine, or for one of its ranks."""
    _check_device(device)
    on_gpus = device == "cuda" or (device == "auto" and "GPU" in ray.cluster_resources())
    return {"CPU": cpus} | ({"GPU": 1.0} if on_gpus else {})


def with_absolute_paths[Options: ModelOptions](options: Options) -> Options:
    """A worker's directory need not be ours."""
    changes = _absolute_folders(options, "model", "tokenizer")
    if options.event_log:
        changes["event_log"] = str(Path(options.event_log).absolute())
    if (drafter := options.speculative_config) and (head := _absolute_folders(drafter, "model")):
        changes["speculative_config"] = drafter.replace(**head)
    return options.replace(**changes)


def gpu_index(assigned: int | str, environment: Mapping[str, str] = os.environ) -> int:
    """PyTorch's number for the GPU that Ray assigned.

    Ray hides the others, unless RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES is set. Either way,
    what it assigns is an entry of the visible list, if there is a list.
    """
    visible = environment.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return int(assigned)
    entries = [entry.strip() for entry in visible.split(",")]
    if str(assigned) not in entries:
        raise EngineError(f"Ray assigned GPU {assigned}, but CUDA_VISIBLE_DEVICES is {visible!r}")
    return entries.index(str(assigned))


def describe(resources: Mapping[str, float]) -> str:
    return " and ".join(f"{amount:g} {name}" for name, amount in sorted(resources.items()))


def _absolute_folders(settings: Settings, *names: str) -> dict[str, Any]:
    given = {name: getattr(settings, name) for name in names}
    return {name: Path(at).absolute() for name, at in given.items() if at and Path(at).is_dir()}


def _check_device(device: str) -> None:
    if device not in ("auto", "cpu", "cuda"):
        raise InvalidInputError(f"device={device!r}, but Ray picks each GPU; use 'cuda'")


def _share_of(group: PlacementGroup, workers: int, device: str) -> dict[str, float]:
    if not isinstance(group, PlacementGroup):
        raise InvalidInputError(f"shared_pg must be a Ray placement group, not {group!r:.60}")
    bundles = group.bundle_specs[:workers]
    if len(bundles) < workers:
        raise InvalidInputError(
            f"shared_pg has {len(bundles)} bundles, but the engines' ranks need {workers}, one each"
        )
    share = {"CPU": COLOCATED_SHARE} if all("CPU" in bundle for bundle in bundles) else {}
    if device == "cuda" or (device == "auto" and any("GPU" in bundle for bundle in bundles)):
        share["GPU"] = COLOCATED_SHARE
        for index, bundle in enumerate(bundles):
            if bundle.get("GPU", 0) < COLOCATED_SHARE:
                raise InvalidInputError(f"bundle {index} of shared_pg lacks a GPU: {bundle}")
    return share


def _shortfall(bundles: Iterable[Mapping[str, float]]) -> str:
    needed: Counter[str] = Counter()
    for bundle in bundles:
        needed.update(bundle)
    free, total = ray.available_resources(), ray.cluster_resources()
    lacks = [
        f"{amount:g} {name} are needed, and {free.get(name, 0):g} of the cluster's "
        f"{total.get(name, 0):g} are free"
        for name, amount in sorted(needed.items())
        if amount > free.get(name, 0)
    ]
    return "; ".join(lacks) or f"{describe(needed)} are free, but no node has a whole bundle"
