import asyncio
import gc
import json
import os
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import ray
import torch
from ray.util import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ramet import LLM, EngineError, InvalidInputError, ModelError, SamplingParams
from ramet.api.options import EngineOptions
from ramet.cluster.placement import gpu_index, with_absolute_paths
from ramet.rollout import EnginePool, create_engines
from support.models import Reference, random_tokens

PROMPTS = [random_tokens(seed, 10 + 3 * seed) for seed in range(6)]
UNSEEDED = SamplingParams(max_tokens=8, ignore_eos=True, logprobs=0, detokenize=False)
SEEDED = UNSEEDED.replace(n=2, seed=1)
SMALL = {"kv_cache_tokens": 2048, "max_num_seqs": 16}

pytestmark = pytest.mark.usefixtures("cluster")


@pytest.fixture(scope="module")
def one_engine(tiny_folder):
    with LLM(tiny_folder, device="cpu", **SMALL) as llm:
        yield llm


@pytest.fixture(scope="class")
def log_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("logs")


@pytest.fixture(scope="class")
def pool(cluster, tiny_folder, policy_folder, log_folder):
    options = SMALL | {"tokenizer": policy_folder, "event_log": log_folder / "run.jsonl"}
    with create_engines(tiny_folder, 2, 2, **options) as pool:
        yield pool


@pytest.fixture
def new_weights(tiny_folder, request):
    """Unlike any that an engine has had."""
    weights = Reference(tiny_folder).model.state_dict()
    generator = torch.Generator().manual_seed(zlib.crc32(request.node.name.encode()))
    return {
        name: tensor + 0.05 * torch.randn(tensor.shape, generator=generator)
        for name, tensor in weights.items()
    }


def assert_same(results, expected):
    assert [r.prompt_token_ids for r in results] == [r.prompt_token_ids for r in expected]
    ours, theirs = ([o for r in each for o in r.outputs] for each in (results, expected))
    assert [o.token_ids for o in ours] == [o.token_ids for o in theirs]
    for own, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(own.token_logprobs, other.token_logprobs, atol=1e-4, rtol=0)


def assert_each_engine_has(weights, pool, one_engine):
    one_engine.update_weights(weights)
    expected = one_engine.generate(PROMPTS, SEEDED)
    for engine in pool:
        assert_same(ray.get(engine.generate.remote(PROMPTS, SEEDED)), expected)


def eventually(condition):
    while not condition():  # The test's timeout bounds this.
        time.sleep(0.02)


def free_gpus():
    return ray.available_resources().get("GPU", 0)


def busy(pool):
    return sum(stats.running_requests + stats.waiting_requests for stats in pool.stats())


class TestTwoEnginesOfTwoRanks:
    def test_each_engine_logs_its_own_rank_to_its_own_file(self, pool, log_folder):
        for rank, engine in enumerate(pool):
            ray.get(engine.generate.remote(PROMPTS[:1], UNSEEDED))
            lines = (log_folder / f"run.dp{rank}.jsonl").read_text().splitlines()
            ranks = {(e["dp_rank"], e["dp_size"], e["tp_size"]) for e in map(json.loads, lines)}
            assert ranks == {(rank, 2, 2)}

    def test_they_match_one_engine(self, pool, one_engine, tiny_folder):
        assert_each_engine_has(tiny_folder, pool, one_engine)
        assert_same(pool.generate(PROMPTS, SEEDED), one_engine.generate(PROMPTS, SEEDED))

    def test_text_and_ids_mix_with_settings_of_their_own(self, pool, one_engine):
        each = [SEEDED.replace(max_tokens=count) for count in (2, 9, 4)]
        results = pool.generate(["w5 w6", [7, 8], {"prompt": "w9"}], each)
        assert_same(results, one_engine.generate([[5, 6], [7, 8], [9]], each))

    def test_each_rank_has_a_gpu_of_one_packed_group(self, pool):
        gpus = [seat.gpu_ids for replica in pool.replicas for seat in replica.seats]
        assert sorted(gpus) == [("60",), ("61",), ("62",), ("63",)]
        (group,) = [g for g in placement_group_table().values() if g["state"] == "CREATED"]
        assert group["strategy"] == "PACK"
        assert list(group["bundles"].values()) == [{"CPU": 1, "GPU": 1}] * 4

    def test_unseeded_replicas_differ(self, pool):
        first, second = ray.get([engine.generate.remote(PROMPTS[0], UNSEEDED) for engine in pool])
        assert first[0].outputs[0].token_ids != second[0].outputs[0].token_ids

    def test_a_prompts_samples_stay_on_one_engine_and_both_engines_work(self, pool):
        pool.reset_prefix_cache()
        before = [stats.computed_tokens for stats in pool.stats()]
        prompts = [random_tokens(seed, 40) for seed in (10, 11) for _ in range(4)]
        pool.generate(prompts, UNSEEDED.replace(max_tokens=1))
        assert [s.computed_tokens - b for s, b in zip(pool.stats(), before, strict=True)] == [
            40,
            40,
        ]

    @pytest.mark.parametrize("transport", ["ipc", "broadcast", "broadcast"])
    def test_they_match_one_engine_after_an_update(self, pool, one_engine, new_weights, transport):
        pairs = iter(new_weights.items())
        versions = pool.update_weights(pairs, "new", transport=transport, bucket_bytes=50_000)
        assert versions == ["new", "new"]
        assert_each_engine_has(new_weights, pool, one_engine)

    def test_one_update_reaches_a_near_engine_and_a_far_one(self, pool, one_engine, new_weights):
        near, other = pool.replicas
        far = replace(other, seats=(replace(other.seats[0], site="host elsewhere"),))
        spread = EnginePool([near, far], pool.limits, UNSEEDED)
        assert list(spread.colocated("cpu")) == [pool[0]]
        with pytest.raises(InvalidInputError, match="engine 1 is on host elsewhere"):
            spread.update_weights(new_weights, transport="ipc")
        spread.update_weights(iter(new_weights.items()), bucket_bytes=50_000)
        assert_each_engine_has(new_weights, pool, one_engine)

    def test_a_link_that_another_sender_took_is_made_again(self, pool, one_engine, new_weights):
        other = {"model.norm.weight": torch.ones(64)}
        pool.update_weights(other, transport="broadcast")
        ray.get(ray.put(pool))[1:].update_weights(other, transport="broadcast")
        pool.update_weights(new_weights, transport="broadcast")
        assert_each_engine_has(new_weights, pool, one_engine)

    @pytest.mark.parametrize("transport", ["ipc", "broadcast"])
    def test_half_an_update_is_never_served(self, pool, one_engine, new_weights, transport):
        def interrupted():
            yield from list(new_weights.items())[:20]
            raise KeyError("the trainer failed")

        with pytest.raises(KeyError, match="the trainer failed"):
            pool.update_weights(interrupted(), transport=transport, bucket_bytes=50_000)
        with pytest.raises(EngineError, match="weights"):
            pool.generate(PROMPTS, SEEDED)
        with pytest.raises(ModelError, match=r"engine \d: weight nonsense has no place"):
            pool.update_weights({"nonsense": torch.ones(2)}, transport=transport)
        pool.update_weights(new_weights, transport=transport)
        assert_each_engine_has(new_weights, pool, one_engine)

    @pytest.mark.parametrize("transport", ["ipc", "broadcast"])
    def test_of_two_updates_at_once_the_later_one_is_served_whole(
        self, pool, one_engine, new_weights, transport
    ):
        def later():
            for pair in new_weights.items():
                yield pair
                begun.set()
                refused.wait()

        def earlier():
            yield from ((name, -tensor) for name, tensor in new_weights.items())
            sent.append(thread.submit(pool[:].update_weights, later()))
            begun.wait()

        begun, refused, sent = threading.Event(), threading.Event(), []
        with ThreadPoolExecutor(1) as thread:
            try:
                with pytest.raises(EngineError, match="another call has taken over"):
                    pool.update_weights(earlier(), transport=transport)
            finally:
                refused.set()
        assert len(sent[0].result()) == 2
        assert_each_engine_has(new_weights, pool, one_engine)

    def test_a_direct_call_takes_an_update_over_too(self, pool, new_weights):
        def overtaken():
            yield from new_weights.items()
            ray.get(pool[0].begin_weight_update.remote())

        with pytest.raises(EngineError, match="another call has taken over"):
            pool[:1].update_weights(overtaken())
        ray.get(pool[0].abandon_weight_update.remote())

    def test_a_direct_caller_cannot_add_to_the_pools_update(self, pool, new_weights):
        def intruded():
            yield from new_weights.items()
            with pytest.raises(EngineError, match="another call has taken over"):
                ray.get(pool[0].finish_weight_update.remote())

        ray.get(pool[0].begin_weight_update.remote())
        pool[:1].update_weights(intruded())

    def test_a_refusal_by_every_engine_is_reported_once(self, pool, monkeypatch):
        printed = []
        monkeypatch.setattr("ray._private.worker.logger.error", printed.append)
        with pytest.raises(InvalidInputError, match="level=3"):
            pool.sleep(3)
        pool.stats()
        gc.collect()
        pool.stats()
        assert printed == []

    def test_async_calls_wait_out_a_pause_and_can_be_cancelled(self, pool, one_engine, tiny_folder):
        async def step():
            kept = asyncio.create_task(pool.generate_async(PROMPTS, SEEDED))
            dropped = asyncio.create_task(pool.generate_async(PROMPTS, UNSEEDED))
            await asyncio.to_thread(eventually, lambda: busy(pool) == 3 * len(PROMPTS))
            dropped.cancel()
            await asyncio.to_thread(eventually, lambda: busy(pool) == 2 * len(PROMPTS))
            pool.update_weights(tiny_folder)
            pool.resume()
            return await kept

        pool.pause()
        with pytest.raises(EngineError, match="paused"):
            pool.generate(PROMPTS, SEEDED)
        one_engine.update_weights(tiny_folder)
        assert_same(asyncio.run(step()), one_engine.generate(PROMPTS, SEEDED))

    def test_bad_prompts_are_numbered_as_the_caller_gave_them(self, pool):
        with pytest.raises(InvalidInputError, match="prompt 6 holds token id 999"):
            pool.generate([*PROMPTS, [999]], SEEDED)
        with pytest.raises(InvalidInputError, match="prompt 6 is too long"):
            pool.generate([*PROMPTS, "w5 " * 600], SEEDED)
        assert pool.generate([], SEEDED) == []

    def test_a_killed_actor_is_a_clear_error_and_shutdown_frees_the_group(self, pool, new_weights):
        ray.kill(pool.replicas[1].other_ranks[0])
        with pytest.raises(EngineError, match=r"engine 1: .*rank failed or died"):
            eventually(lambda: not pool.generate(PROMPTS, SEEDED))
        ray.kill(pool[0])
        with pytest.raises(EngineError, match="engine 0 has died"):
            eventually(lambda: not pool[:1].generate(PROMPTS, SEEDED))
        with pytest.raises(EngineError, match="engine 0 has died"):
            pool[:1].update_weights(new_weights, transport="broadcast")
        pool.shutdown()
        eventually(lambda: free_gpus() == 4)
        assert {group["state"] for group in placement_group_table().values()} == {"REMOVED"}
        with pytest.raises(EngineError, match="shut down"):
            pool.generate(PROMPTS, SEEDED)


@ray.remote(num_cpus=0, num_gpus=0.8)
class Trainer:
    def gpus(self):
        return tuple(map(str, ray.get_gpu_ids()))

    def environment(self):
        return {"CUDA_VISIBLE_DEVICES": os.environ["CUDA_VISIBLE_DEVICES"]}

    def publish(self, pool, weights):
        own = pool.colocated("cpu")
        own.wake_up(["weights"])
        own.update_weights(weights)
        own.wake_up(["kv_cache"])


@pytest.fixture
def trainers_group():
    group = placement_group([{"GPU": 1, "CPU": 1}] * 2)
    yield group
    remove_placement_group(group)


def test_colocated_engines_share_the_trainers_gpus(
    trainers_group, tiny_folder, one_engine, new_weights
):
    bundle = PlacementGroupSchedulingStrategy(trainers_group, 1)
    trainer = Trainer.options(scheduling_strategy=bundle).remote()
    gpus = ray.get(trainer.gpus.remote())
    with create_engines(tiny_folder, 2, 1, 5, trainers_group, enable_sleep=True, **SMALL) as pool:
        assert pool.replicas[1].seats[0].gpu_ids == gpus != pool.replicas[0].seats[0].gpu_ids
        options = [ray.get(engine.engine_options.remote()) for engine in pool]
        assert [each.seed for each in options] == [5, 6]
        assert [(o.data_parallel_rank, o.data_parallel_size) for o in options] == [(0, 2), (1, 2)]
        with pytest.raises(EngineError, match="asleep"):
            pool.generate(PROMPTS, SEEDED)
        pool.wake_up()
        assert_each_engine_has(tiny_folder, pool, one_engine)
        pool.sleep(2)
        assert pool.is_sleeping()
        ray.get(trainer.publish.remote(pool, new_weights))
        assert_each_engine_has(new_weights, pool, one_engine)
    assert placement_group_table(trainers_group)["state"] == "CREATED"
    assert ray.get(trainer.gpus.remote()) == gpus


def test_a_full_bundle_is_named_and_a_worker_that_sees_every_gpu_finds_its_own(
    trainers_group, tiny_folder
):
    trainer = Trainer.options(
        num_gpus=1,
        scheduling_strategy=PlacementGroupSchedulingStrategy(trainers_group, 0),
        runtime_env={"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}},
    ).remote()
    (gpu,), environment = ray.get([trainer.gpus.remote(), trainer.environment.remote()])
    assert environment == {"CUDA_VISIBLE_DEVICES": "60,61,62,63"}
    assert gpu_index(gpu, environment) == int(gpu) - 60
    with pytest.raises(EngineError, match=r"needs 0\.2 CPU and 0\.2 GPU free in bundle 0"):
        create_engines(tiny_folder, shared_pg=trainers_group, placement_timeout=1)


def test_a_timeout_names_what_is_missing_and_leaves_no_group(tiny_folder):
    with pytest.raises(EngineError, match=r"6 GPU are needed, and \d of the cluster's 4 are free"):
        create_engines(tiny_folder, 3, 2, placement_timeout=1)
    assert {group["state"] for group in placement_group_table().values()} == {"REMOVED"}


def test_an_engine_that_cannot_start_gives_its_own_error_and_leaves_no_group(tiny_folder):
    with pytest.raises(InvalidInputError, match="engine 0: max_model_len=9999 is above"):
        create_engines(tiny_folder, device="cpu", max_model_len=9999)
    assert {group["state"] for group in placement_group_table().values()} == {"REMOVED"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"num_engines": 0}, "num_engines=0"),
        ({"num_engines": 3}, "has 2 bundles, but the engines' ranks need 3"),
        ({"device": "cuda:1"}, "Ray picks each GPU"),
        ({"data_parallel_size": 2}, "sets data_parallel_size itself; give num_engines"),
        ({"max_len": 5}, "unknown option 'max_len'"),
    ],
)
def test_bad_settings_are_refused(tiny_folder, trainers_group, arguments, cause):
    with pytest.raises(InvalidInputError, match=cause):
        create_engines(tiny_folder, shared_pg=trainers_group, **arguments)


@pytest.mark.parametrize(
    ("assigned", "visible", "index"),
    [(3, "3", 0), (3, None, 3), ("6", "4,5,6,7", 2), ("GPU-b", "GPU-a,GPU-b", 1)],
)
def test_a_worker_finds_its_gpu_whether_or_not_ray_hides_the_others(assigned, visible, index):
    assert gpu_index(assigned, {"CUDA_VISIBLE_DEVICES": visible} if visible else {}) == index


def test_workers_are_given_folders_by_absolute_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder").mkdir()
    drafter = {"method": "eagle3", "model": "folder"}
    options = with_absolute_paths(
        EngineOptions(model="folder", tokenizer="org/name", speculative_config=drafter)
    )
    assert options.model == options.speculative_config.model == str(tmp_path / "folder")
    assert options.tokenizer == "org/name"
