"""Both engine stages on a real cluster. Each engine takes seconds to start, so tests share them."""

import json
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import psutil
import pyarrow as pa
import pytest
import ray

from ramet import EngineError, InvalidInputError, SamplingParams
from ramet.batch import ProcessorConfig, build_processor
from support import servers
from support.batches import assert_echoed, numbered, read_jsonl, write_jsonl
from support.clusters import local_cluster
from support.servers import Server, is_alive

wait_until = partial(servers.wait_until, seconds=400)  # Many processes import torch at once.
PARAMS = SamplingParams(seed=3, max_tokens=16, logprobs=0)
SMALL = {"batch_size": 4, "max_concurrent_batches": 2}
SMALL_FLAGS = "--batch-size", 4, "--max-concurrent-batches", 2


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with local_cluster(gpus=0) as context:
        yield context


def actors(name):
    """The processes of this cluster whose titles have `name`."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if re.match(f"ray::.*{name}", " ".join(process.cmdline())) and is_alive(process):
                found.append(process)
    return found


def wait_until_freed():
    wait_until(lambda: not actors("(MapWorker|Rank|GroupKeeper|Shelf)"))
    wait_until(lambda: ray.available_resources().get("CPU") == 8)


def dataset_of(rows):
    return ray.data.from_arrow(pa.Table.from_pylist(rows))


def by_id(dataset):
    return sorted(dataset.take_all(), key=lambda row: row["id"])


def assert_generated(rows, llm, count):
    assert [row["id"] for row in rows] == list(range(count))
    for row, result in zip(rows, llm.generate([r["prompt"] for r in rows], PARAMS), strict=True):
        assert (row["generated_text"], row["error"]) == (result.outputs[0].text, None)
        assert row["num_generated_tokens"] == len(result.outputs[0].token_ids)
        assert row["logprobs"] == pytest.approx(result.outputs[0].token_logprobs, abs=1e-4)


@pytest.mark.parametrize("stage", [{}, {"base_url": "http://127.0.0.1/v1"}], ids=["own", "remote"])
@pytest.mark.parametrize(
    ("concurrency", "cpu", "engines"), [(3, (1, 3), (3, 3)), ((2, 4), (2, 4), (2, 4))], ids=str
)
def test_ray_is_given_the_pool_sizes_of_the_rule(stage, concurrency, cpu, engines):
    config = ProcessorConfig(model="m", concurrency=concurrency, **stage)
    operator, sizes = build_processor(config)(dataset_of(numbered(1)))._logical_plan.dag, []
    for _ in range(3):
        sizes.append((operator.compute.min_size, operator.compute.max_size))
        (operator,) = operator.input_dependencies
    assert sizes == [cpu, engines, cpu]


def test_under_load_a_second_engine_starts_and_a_killed_one_loses_no_row(
    llm, letters_folder, tmp_path
):
    def working():
        return [log for log in tmp_path.glob("steps.*.jsonl") if log.stat().st_size]

    def rows_run():
        """A row's prompt is read once, and no other position but its decodes'."""
        lines = [line for log in working() for line in log.read_text().split("\n")[:-1]]
        plans = [json.loads(line)["plan"] for line in lines]
        return sum(plan["reads"] - plan["decodes"] for plan in plans)

    def preprocess(row):
        """Holds back all but the first batch, so that the load comes when the test is ready."""
        seen.append(row)
        while len(seen) > 4 and not gate.exists():
            time.sleep(0.05)
        return {}

    seen, gate = [], tmp_path / "gate"
    own = {"model": letters_folder, "event_log": tmp_path / "steps.jsonl"}
    config = ProcessorConfig(**own, concurrency=(1, 2), sampling_params=PARAMS, **SMALL)
    in_flight = config.batch_size * config.max_concurrent_batches
    with ThreadPoolExecutor(1) as thread:
        rows = thread.submit(by_id, build_processor(config, preprocess)(dataset_of(numbered(48))))
        try:
            wait_until(working)
            (first,) = actors("EngineWorker")
            (step_loop,) = first.children()
            step_loop.suspend()  # The load lasts for as long as the second engine takes to start.
        finally:
            gate.touch()
        try:
            wait_until(lambda: len(working()) == 2)
            assert len(actors("EngineWorker")) == 2
            wait_until(lambda: rows_run() > 2 * in_flight)  # More than may be run again.
        finally:
            first.kill()
            with suppress(psutil.NoSuchProcess):
                step_loop.resume()
        assert_generated(rows.result(), llm, 48)
    wait_until_freed()
    wait_until(lambda: not is_alive(step_loop))
    assert 48 <= rows_run() <= 48 + in_flight


def test_each_tensor_parallel_replica_has_a_placement_group(command, llm, letters_folder, tmp_path):
    def groups():
        table = ray.util.placement_group_table().values()
        return [group["bundles"] for group in table if group["state"] == "CREATED"]

    files = write_jsonl(tmp_path / "in.jsonl", numbered(12)), tmp_path / "out.jsonl"
    flags = "--seed", 3, "--max-tokens", 16, "--logprobs", 0, "--tensor-parallel-size", 2
    with ThreadPoolExecutor(1) as thread:
        placed = thread.submit(wait_until, groups)
        command(letters_folder, *files, *flags, *SMALL_FLAGS, "--concurrency", 1)
    assert placed.result() == [{0: {"CPU": 1}, 1: {"CPU": 1}}]
    assert_generated(read_jsonl(files[1]), llm, 12)
    wait_until_freed()
    assert not groups()


def test_clients_of_a_real_server_and_rows_that_fail_in_every_stage(llm, letters_folder, tmp_path):
    def preprocess(row):
        text = "x" * 3000 if row["id"] == 5 else f"row {1 // (row['id'] // 4) and row['id']}"
        return {"messages": [{"role": "user", "content": text}], "sampling_params": {"n": 2}}

    def postprocess(row):
        assert row["id"] != 6, "unlucky"
        texts = [sample["generated_text"] for sample in row["samples"] or []]
        return {"id": row["id"], "texts": texts, "logprobs": row["logprobs"]}

    with Server(letters_folder, tmp_path / "log", key="sk-secret") as server:
        remote = {"model": letters_folder, "base_url": f"{server.url}/v1", "api_key": "sk-secret"}
        config = ProcessorConfig(**remote, sampling_params=PARAMS, batch_size=4)
        table = pa.table({"id": pa.array(range(8), pa.int8()), "tag": ["007"] * 8})
        server.wait_ready()
        dataset = build_processor(config, preprocess, postprocess)(ray.data.from_arrow(table))
        blocks = list(dataset.iter_batches(batch_size=None, batch_format="pyarrow"))
    assert {tuple(block.column_names) for block in blocks} == {
        ("id", "tag", "texts", "logprobs", "error")
    }
    found = pa.concat_tables(blocks, promote_options="permissive").sort_by("id")
    assert found.select(["id", "tag"]).equals(table)
    rows = found.to_pylist()
    assert all(row["error"].startswith("preprocess: ZeroDivisionError") for row in rows[:4])
    assert "too long" in rows[5]["error"]
    assert rows[6]["error"].startswith("postprocess: AssertionError: unlucky")
    for row in rows[4], rows[7]:
        (result,) = llm.chat([{"role": "user", "content": f"row {row['id']}"}], PARAMS.replace(n=2))
        assert row["texts"] == [output.text for output in result.outputs]
        assert row["logprobs"] == pytest.approx(result.outputs[0].token_logprobs, abs=1e-4)
    logs = ray._private.worker.global_worker.node.get_logs_dir_path()
    assert subprocess.run(["grep", "-rq", "sk-secret", logs]).returncode == 1


def test_a_driver_joins_the_cluster_and_goes_on_after_it_is_killed(
    on_echo, echo, cluster, tmp_path, monkeypatch
):
    killed, admitted = threading.Event(), set()

    def script(text, attempt):
        """Answers the first 20 batches to come, in whichever order, with a 429 and a 500 each."""
        batch, place = divmod(int(text.split()[1]), 4)
        with echo.lock:
            if len(admitted) < 20:
                admitted.add(batch)
        if batch not in admitted:
            killed.wait()
        elif attempt == 1 and place < 2:
            return (429, 500)[place], {}, ""
        return None

    echo.script = script
    monkeypatch.setenv("RAY_ADDRESS", cluster.address_info["gcs_address"])
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    job = write_jsonl(tmp_path / "in.jsonl", numbered(120)), tmp_path / "out.jsonl"
    job += (*SMALL_FLAGS, "--rows-per-part", 8)
    line = [sys.executable, "-m", "ramet", "batch", "echo", *job, "--base-url", echo.url]
    driver = subprocess.Popen([*map(str, line), "--concurrency", "2"])
    try:
        wait_until(lambda: echo.asked.total() == 40 + 80 + 2 * 8)  # Both clients are full.
        assert len(actors("EngineWorker")) == 2
    finally:
        driver.kill()
        driver.wait()
        killed.set()
    wait_until_freed()
    on_echo(*job)  # Without Ray, which does not make it another job.
    assert_echoed(read_jsonl(job[1]), 120)
    in_flight = 2 * (2 + 4) * 4
    assert echo.asked.total() - 40 <= 120 + in_flight + 8


def test_a_pool_that_can_never_fit_names_what_is_missing(command, letters_folder, tmp_path):
    with pytest.raises(EngineError, match="lacks 2 GPU"):
        config = ProcessorConfig(model="m", device="cuda", concurrency=(2, 4))
        build_processor(config)(dataset_of(numbered(1)))
    files = write_jsonl(tmp_path / "in.jsonl", numbered(1)), tmp_path / "out.jsonl"
    flags = "--concurrency", 5, "--tensor-parallel-size", 2
    assert "lacks 2 CPU" in command(letters_folder, *files, *flags, status=1).err


def test_chained_processors_must_fit_together_or_take_turns():
    config = ProcessorConfig(model="m", concurrency=4)
    first = build_processor(config)(dataset_of(numbered(1))).select_columns(["prompt"])
    build_processor(config.replace(concurrency=3))(first)
    with pytest.raises(EngineError, match=r"earlier engines .* lacks 1 CPU; call materialize"):
        build_processor(config)(first)


def test_a_wait_for_resources_is_announced(monkeypatch, caplog):
    monkeypatch.setattr(ray, "available_resources", lambda: {"CPU": 1.0})
    build_processor(ProcessorConfig(model="m", concurrency=3))(dataset_of(numbered(1)))
    assert "need 2 CPU that other work holds" in caplog.text


def test_ray_does_not_end_a_slow_job_unless_it_was_told_to():
    process = build_processor(ProcessorConfig(model="m"))
    plain, limited = dataset_of(numbered(1)), dataset_of(numbered(1))
    limited.context.execution_no_progress_timeout_s = 60
    assert process(plain).context.execution_no_progress_timeout_s == -1
    assert process(limited).context.execution_no_progress_timeout_s == 60


def test_an_error_in_an_actor_reaches_the_command_as_one_line(on_echo, echo, tmp_path):
    echo.script = lambda text, attempt: (401, {}, {"error": {"message": "who?"}})
    files = write_jsonl(tmp_path / "in.jsonl", numbered(1)), tmp_path / "out.jsonl"
    last = on_echo(*files, "--concurrency", 1, status=1).err.splitlines()[-1]
    assert last == f"error: {echo.url}/completions: the server answered 401: who?"
    wait_until_freed()


def test_columns_are_checked_at_the_start():
    process = build_processor(ProcessorConfig(model="m"))
    with pytest.raises(InvalidInputError, match="output column 'finish_reason'"):
        process(dataset_of([{"prompt": "a", "finish_reason": "mine"}]))
    with pytest.raises(InvalidInputError, match="no messages or prompt column, only text"):
        process(dataset_of([{"text": "a"}]))
