"""Sizes each stage's pool of actors by the rule of `concurrency`."""

import logging
from collections import Counter
from typing import Any

import ray
from pydantic import SecretStr
from ray.data import ActorPoolStrategy, Dataset

from ramet.api.errors import EngineError
from ramet.batch.config import ProcessorConfig
from ramet.batch.engines.client import read_key
from ramet.batch.on_ray.engine_worker import EngineWorker
from ramet.cluster.placement import describe, with_absolute_paths, worker_needs
from ramet.protocol.rerank_options import RerankOptions

_RAYS_PATIENCE_SECONDS = 30 * 60  # By default it ends a dataset in which no batch moves so long.

_log = logging.getLogger("ramet.batch")


def for_workers(config: ProcessorConfig) -> ProcessorConfig:
    """Workers have neither this process's directory nor its environment."""
    if config.base_url:
        return config.replace(api_key=SecretStr(read_key(config)))
    return with_absolute_paths(config)


def batches_per_engine(config: ProcessorConfig) -> int:
    """A pool that can grow also queues batches at each engine, since Ray measures load by them."""
    least, most = config.concurrency_tuple(static=True)
    return config.max_concurrent_batches * (1 if least == most else 2)


def add_cpu_stage(
    dataset: Dataset, config: ProcessorConfig, stage: type, *arguments: Any, **batching: Any
) -> Dataset:
    """It reserves no CPU: on a small machine it would keep the engines from starting."""
    least, most = config.concurrency_tuple()
    return dataset.map_batches(
        stage,
        fn_constructor_args=(config, *arguments),
        compute=ActorPoolStrategy(min_size=least, max_size=most),
        batch_format="pyarrow",
        num_cpus=0,
        **batching,
    )


def add_engine_stage(
    dataset: Dataset, config: ProcessorConfig, reranking: RerankOptions | None, spare_cpus: int
) -> Dataset:
    """`spare_cpus` must be left beside the engines, for the tasks that read the dataset."""
    least, most = config.concurrency_tuple(static=True)
    needs = _needs(config)
    if needs and not config.wait_for_nodes:
        _check_capacity(config, _earlier_stages(dataset), spare_cpus)
    if config.tensor_parallel_size > 1:  # Each replica's placement group holds them.
        needs = {}
    # A wait for nodes, a download or a batch of long answers may well take longer.
    if dataset.context.execution_no_progress_timeout_s == _RAYS_PATIENCE_SECONDS:
        dataset.context.execution_no_progress_timeout_s = -1
    pool = ActorPoolStrategy(
        min_size=least,
        max_size=most,
        max_concurrent_calls_per_actor=config.max_concurrent_batches,
        max_tasks_in_flight_per_actor=batches_per_engine(config),
        enable_true_multi_threading=True,
    )
    return dataset.map_batches(
        EngineWorker,
        fn_constructor_args=(config, reranking),
        compute=pool,
        batch_format="pyarrow",
        num_cpus=needs.get("CPU", 0),
        num_gpus=needs.get("GPU", 0),
    )


def _needs(config: ProcessorConfig) -> dict[str, float]:
    return {} if config.base_url else worker_needs(config.device, config.cpus_per_worker)


def _least_workers(config: ProcessorConfig) -> int:
    return config.concurrency_tuple(static=True)[0] * config.tensor_parallel_size


def _reserved(configs: list[ProcessorConfig]) -> Counter[str]:
    reserved: Counter[str] = Counter()
    for config in configs:
        reserved.update({n: _least_workers(config) * each for n, each in _needs(config).items()})
    return reserved


def _earlier_stages(dataset: Dataset) -> list[ProcessorConfig]:
    """Ray starts all of a dataset's engines at once, and has no public way to list them."""
    operators: Any = dataset._logical_plan.dag.post_order_iter()
    return [o.fn_constructor_args[0] for o in operators if getattr(o, "fn", None) is EngineWorker]


def _check_capacity(
    config: ProcessorConfig, earlier: list[ProcessorConfig], spare_cpus: int
) -> None:
    workers, needs = _least_workers(config), _needs(config)
    total, wanted, taken = Counter(ray.cluster_resources()), _reserved([config]), _reserved(earlier)
    wanted["CPU"] += spare_cpus
    advice = "lower concurrency"
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    room = sum(min(int(node.get(n, 0) / needs[n] + 1e-9) for n in needs) for node in nodes)
    if missing := wanted - total:
        cause = f"the cluster lacks {describe(missing)}"
    elif room < workers:
        cause = f"the cluster's nodes have room for {room}"
    elif missing := wanted + taken - total:
        cause = f"beside this dataset's earlier engines the cluster lacks {describe(missing)}"
        advice = "call materialize() on the earlier processor's dataset, so that they take turns"
    else:
        if busy := _reserved([config]) - Counter(ray.available_resources()):
            _log.warning("the engines need %s that other work holds, and may wait", describe(busy))
        return
    reading = f", and reading needs {spare_cpus} CPU" if spare_cpus else ""
    raise EngineError(
        f"{workers} engines or ranks need {describe(needs)} each{reading}, but {cause}; "
        f"{advice}, or set wait_for_nodes if the cluster can grow"
    )
