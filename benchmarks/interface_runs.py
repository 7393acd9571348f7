"""Runs the work of interfaces.py through each interface.

Each context starts one engine. It yields the id of the process whose memory counts, and a function
for each interface that uses the engine. Imports are late, since each has a process of its own.
"""

import asyncio
import json
import os
import re
import time
from contextlib import closing, contextmanager
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch
from urllib.request import urlopen

import over_http
from interface_cases import Work
from ramet.api.sampling import SamplingParams

SEQUENCES_AT_ONCE = 4096  # Of the 8,192 that the server's queue holds.


class Timing(NamedTuple):
    seconds: float
    generated_tokens: int
    device_seconds: float | None = None  # In this very run.


def with_device_seconds(interface, clock):
    """`clock` tells how long the device has been busy so far."""

    def run(work: Work) -> Timing:
        before = clock()
        return interface(work)._replace(device_seconds=clock() - before)

    return run


def busy_seconds(stats) -> float:
    return stats.prefill_seconds + stats.decode_seconds


def call(door, work: Work, prompts: list, **settings):
    if work.labels:
        return door.score_labels(prompts, [*work.labels.values()])
    return door.generate(prompts, SamplingParams(**work.settings, **settings))


def timed(work: Work, run) -> Timing:
    """`run` returns each call's result."""
    start = time.perf_counter()
    replies = run()
    seconds = time.perf_counter() - start
    results = () if work.labels else chain.from_iterable(replies)
    return Timing(seconds, sum(len(result.outputs[0].token_ids) for result in results))


@contextmanager
def blocking(options: dict, scratch: Path):
    from ramet import LLM

    def with_ids(work: Work) -> Timing:
        prompts = work.ids.tolist()
        return timed(work, lambda: [call(llm, work, prompts, detokenize=False)])

    def with_text(work: Work) -> Timing:
        return timed(work, lambda: [call(llm, work, work.texts)])

    with LLM(**options) as llm:
        clocked = partial(with_device_seconds, clock=lambda: busy_seconds(llm.stats()))
        yield os.getpid(), {"ids": clocked(with_ids), "text": clocked(with_text)}


@contextmanager
def asynchronous(options: dict, scratch: Path):
    from ramet import AsyncLLM

    async def call_all(work: Work) -> list:
        return await asyncio.gather(*(call(llm, work, prompts) for prompts in work.calls))

    def run(work: Work) -> Timing:
        return timed(work, lambda: loop.run_until_complete(call_all(work)))

    with AsyncLLM(**options) as llm, closing(asyncio.new_event_loop()) as loop:
        yield (
            os.getpid(),
            {"async": with_device_seconds(run, lambda: busy_seconds(asyncio.run(llm.stats())))},
        )


@contextmanager
def served(options: dict, scratch: Path):
    def run(extra: dict, work: Work) -> Timing:
        route, key, common = "/v1/completions", "prompt", work.settings | extra
        if work.labels:
            route, key, common = "/v1/score", "items", {"label_token_ids": [*work.labels.values()]}
        elif "prompt_logprobs" in common:
            common |= {"echo": True, "logprobs": common.pop("prompt_logprobs")}
        bodies = [common | {key: prompts} for prompts in work.calls]
        seconds, _, tokens = post_all(route, bodies, SEQUENCES_AT_ONCE // work.prompts_per_call)
        return Timing(seconds, tokens)

    def device_seconds() -> float:
        with urlopen(f"{url}/metrics") as reply:
            found = re.findall(
                rb"^ramet:compute_seconds_total\S+ (\S+)", reply.read(), re.MULTILINE
            )
        return sum(map(float, found))

    with (
        over_http.serving(scratch / "log", **options) as (url, server),
        over_http.posting(url, clients=min(os.cpu_count(), 8)) as post_all,
    ):
        whole, streamed = (
            with_device_seconds(partial(run, extra), device_seconds)
            for extra in ({}, over_http.STREAMED)
        )
        yield server.pid, {"http": whole, "streams": streamed}


@contextmanager
def in_files(options: dict, scratch: Path):
    import batch_job
    from ramet.batch.config import ProcessorConfig

    def run(work: Work) -> Timing:
        from ramet.batch.engines.answerer import Answerer

        path = scratch / "rows.jsonl"
        path.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in work.texts))
        asked = {"sampling_params": SamplingParams(**work.settings)}
        if work.labels:
            asked = {"labels": [word.strip() for word in work.labels]}
        config = ProcessorConfig(**options, **asked)
        engine._answerer = Answerer(engine._llm, config, None)  # It holds a job's labels.
        phases, tokens = batch_job.time_job(config, path, on_ray=False)
        return Timing(phases["job_s"], tokens)

    engine = batch_job.KeptEngine(ProcessorConfig(**options), None)
    from ramet.batch import fingerprint  # Only now, while the engine loads.
    from ramet.front import vocabulary

    with (
        patch("ramet.batch.engines.opening.ChildEngine", lambda *_: engine),
        # Hashing the weights and loading a tokenizer belong to a job's start, which is not timed.
        patch.object(fingerprint, "_identify", cache(fingerprint._identify)),
        patch.object(vocabulary, "load_pretrained", cache(vocabulary.load_pretrained)),
    ):
        asyncio.run(engine.start())
        with engine._llm as llm:
            clocked = with_device_seconds(run, lambda: busy_seconds(asyncio.run(llm.stats())))
            yield os.getpid(), {"batch": clocked}


@contextmanager
def on_ray(options: dict, scratch: Path):
    # The second keeps Ray's processes on the loopback address.
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    import ray
    import torch

    from ramet.rollout import create_engines

    def generate(work: Work) -> Timing:
        return timed(work, lambda: [call(pool, work, work.texts)])

    def run(work: Work) -> Timing | None:
        """A pool scores no labels."""
        clocked = with_device_seconds(generate, lambda: busy_seconds(pool.stats()[0]))
        return None if work.labels else clocked(work)

    resources = {"num_cpus": 2, "num_gpus": int(torch.cuda.is_available())}
    resources |= {"object_store_memory": 2**29, "resources": {"TPU": 0}}  # Ray then looks for none.
    with (
        ray.init("local", include_dashboard=False, _node_ip_address="127.0.0.1", **resources),
        create_engines(**options) as pool,
    ):
        yield os.getpid(), {"ray": run}
