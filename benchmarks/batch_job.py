"""Times `ramet batch` against `LLM.generate` on the same rows, or measures its peak memory.

python benchmarks/batch_job.py time MODEL_FOLDER --tokenizer FOLDER [--concurrency 1]
python benchmarks/batch_job.py memory MODEL_FOLDER --tokenizer FOLDER [--concurrency 1]

A job's time is that of checking the input, running the rows and writing the output. Starting and
stopping the engine are left out on both sides. On Ray the clock starts at the first answered
batch, and is scaled up to all rows. Both sides start from text, and each has 0.45 of a GPU.
`memory` needs psutil.
"""

import argparse
import gc
import json
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np

from interface_cases import one_token_words
from ramet.api.sampling import SamplingParams
from ramet.batch.clustered import run_on_ray
from ramet.batch.config import FileOptions, ProcessorConfig
from ramet.batch.engines.child import ChildEngine
from ramet.batch.files.location import Location
from ramet.batch.files.source import Source
from ramet.batch.job import FileJob
from ramet.batch.local import run_locally
from ramet.protocol.rerank_options import RerankOptions


def sizes(workload, rows, rng):
    """The tokens in each row's prompt and output."""
    if workload == "batch":  # As in workloads.py.
        return rng.integers(102, 1025, (rows, 2))
    if workload == "short":
        return np.stack([rng.integers(16, 65, rows), rng.integers(4, 33, rows)], axis=1)
    if workload == "stragglers":
        outputs = np.where(rng.random(rows) < 0.01, 1024, 16)
        return np.stack([rng.integers(16, 65, rows), outputs], axis=1)
    return np.full((rows, 2), (8, 2))


def write_rows(path, words, workload, rows):
    rng = np.random.default_rng(rows)  # Cases must not find each other's prompts cached.
    with path.open("w") as file:
        for index, (prompt, output) in enumerate(sizes(workload, rows, rng).tolist()):
            text = "".join(words[rng.integers(0, len(words), prompt)].tolist())
            row = {"id": index, "prompt": text, "sampling_params": {"max_tokens": output}}
            file.write(json.dumps(row) + "\n")


class KeptEngine(ChildEngine):
    """The engine of `ramet batch`, kept from one job to the next."""

    async def start(self):
        if self._llm is None:
            await super().start()
        gc.freeze()

    async def close(self):
        pass


def time_generate(llm, path):
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    lengths = [row["sampling_params"]["max_tokens"] for row in rows]
    params = {length: SamplingParams(max_tokens=length, ignore_eos=True) for length in {*lengths}}
    prompts, each = [row["prompt"] for row in rows], [params[length] for length in lengths]
    start = time.perf_counter()
    results = llm.generate(prompts, each, use_tqdm=False)
    seconds = time.perf_counter() - start
    return seconds, sum(len(result.outputs[0].token_ids) for result in results)


def time_job(config, path, on_ray):
    start, moments, stopped = time.perf_counter(), [], []
    Source(Location.parse(str(path)), None, "utf-8").digest()
    checking = time.perf_counter() - start
    files = FileOptions(overwrite=True)
    job = FileJob(config, str(path), str(path.with_name("out.jsonl")), files, RerankOptions())

    def runner(*arguments):
        (run_on_ray if on_ray else run_locally)(*arguments)
        stopped.append(time.perf_counter())

    def progress(done):
        if len(moments) < 2 or done == job.source.rows:
            moments.append((time.perf_counter(), time.process_time(), done))

    counts = job.run(runner, progress)
    end = time.perf_counter()
    assert counts.errors == 0, job.first_error
    (ready, cpu_before, before), (last, cpu_after, _) = moments[on_ray], moments[-1]
    running = (last - ready) * counts.rows / (counts.rows - before)
    phases = {"checking_s": checking, "running_s": running, "writing_s": end - stopped[0]}
    aside = {"front_cpu_s": cpu_after - cpu_before, "start_up_s": ready - start - 2 * checking}
    return {"job_s": sum(phases.values())} | phases | aside, counts.generated_tokens


@contextmanager
def comparing(options, concurrency):
    """Yields what times both sides on a file. Their engines start together, and run in turn."""
    options = {"gpu_memory_utilization": 0.45} | options
    params = SamplingParams(ignore_eos=True)
    config = ProcessorConfig(**options, sampling_params=params, concurrency=concurrency or 1)
    engine, usual_threshold = None if concurrency else KeptEngine(config, None), gc.get_threshold()

    def compare(path):
        phases, job_tokens = time_job(config, path, on_ray=bool(concurrency))
        job_threshold = gc.get_threshold()  # `generate` does not get the job's collector settings.
        gc.unfreeze()
        gc.set_threshold(*usual_threshold)
        generate_s, tokens = time_generate(llm, path)
        gc.set_threshold(*job_threshold)
        assert job_tokens == tokens
        figures = {"ratio": phases["job_s"] / generate_s, "generate_s": generate_s} | phases
        return {"generated_tokens": tokens} | {name: round(figures[name], 3) for name in figures}

    from ramet import LLM

    with LLM(**options) as llm, patch("ramet.batch.engines.opening.ChildEngine", lambda *_: engine):
        yield compare


def peak_memory(options, concurrency, path):
    """Of the command and all its descendants, with shared pages counted once."""
    import psutil

    command = [sys.executable, "-m", "ramet", "batch", options["model"], str(path)]
    command += [str(path.with_name("out.jsonl")), "--overwrite", "--ignore-eos"]
    for name, value in (options | {"model": None, "concurrency": concurrency}).items():
        command += [f"--{name.replace('_', '-')}={value}"] if value is not None else []
    start, peaks = time.perf_counter(), np.zeros(2)
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as job:
        while job.poll() is None:
            try:
                used = [p.memory_full_info().pss for p in (job, *job.children(recursive=True))]
                peaks = np.maximum(peaks, [used[0], sum(used)])
            except psutil.Error:  # One has just ended.
                pass
            time.sleep(0.5)
    assert job.returncode == 0
    driver, total = (peaks // 2**20).tolist()
    return {"driver_mib": driver, "all_mib": total, "wall_s": round(time.perf_counter() - start, 1)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["time", "memory"])
    parser.add_argument("model")
    parser.add_argument("--tokenizer")
    parser.add_argument("--concurrency", type=int, help="run on Ray, with this many engines")
    parser.add_argument("--options", type=json.loads, default={}, help="engine options, as JSON")
    parser.add_argument("--cases", nargs="+", help="of batch, short, stragglers, tiny: NAME:ROWS")
    given = parser.parse_args()
    timing = given.mode == "time"
    usual = ["short:20000", "batch:256"] if timing else ["tiny:20000", "tiny:200000"]
    options = {"model": given.model, "tokenizer": given.tokenizer} | given.options
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        if timing:
            measure = stack.enter_context(comparing(options, given.concurrency))
        else:
            measure = partial(peak_memory, options, given.concurrency)
        words = np.array([*one_token_words(Path(given.tokenizer or given.model))])
        path = Path(folder, "rows.jsonl")
        warm_up = ["short:1500"] if timing and not given.concurrency else []
        for place, case in enumerate(warm_up + (given.cases or usual)):
            workload, rows = case.split(":")
            write_rows(path, words, workload, int(rows))
            name = "warm_up" if place < len(warm_up) else "case"
            print(json.dumps({name: case} | measure(path)), flush=True)


if __name__ == "__main__":
    main()
