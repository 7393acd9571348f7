"""Time workloads through `LLM`, and then as streaming completions from `ramet serve`.

    python benchmarks/over_http.py qwen3-0.6b

Every request is sent at once, as token ids, by clients in other processes, and comes back as text
with log-probabilities. The server has its default settings. Exits with 1 above a ratio of 1.25.
"""

import argparse
import asyncio
import itertools
import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import contextmanager
from pathlib import Path

import aiohttp
import psutil
import tokenizers

import workloads

MOST_RATIO = 1.25
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
SPAWN = multiprocessing.get_context("spawn")


def write_tokenizer(folder: Path, vocab_size: int) -> Path:
    """Byte-level BPE: all bytes, words of two to four characters, and last a special token."""
    tokens, merges = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), []
    letters = "abcdefghijklmnopqrstuvwxyz"
    stems = itertools.chain("\u0120" + letters, map(tokens.__getitem__, itertools.count(256)))
    for stem, letter in ((stem, letter) for stem in stems for letter in letters):
        if len(tokens) >= vocab_size - 1:
            break
        tokens.append(stem + letter)
        merges.append((stem, letter))
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, ignore_merges=True))
    backend.add_special_tokens(["<|end|>"])
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return folder


def warm_up_requests(name: str) -> list[workloads.Request]:
    requests = workloads.load(name, seed=99)[:200]
    return [workloads.Request(r.prompt, min(r.output_tokens, 8)) for r in requests]


def model_folder(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    import offline  # Brings in torch, which the clients' processes do not need.

    return offline.random_checkpoint(model)


def time_llm(model: str, names: list[str]) -> tuple[Path, dict[str, float]]:
    """Runs in a process of its own, so that the server finds the device empty."""
    import offline

    folder, seconds = model_folder(model), {}
    with offline.LLM(folder) as llm:
        for name in names:
            offline.run(llm, warm_up_requests(name))
            seconds[name], _ = offline.run(llm, workloads.load(name))
    return folder, seconds


@contextmanager
def serving(log: Path, model: Path, **options):
    """The server's address and its process, once it is ready."""
    command = [sys.executable, "-m", "ramet", "serve", model]
    for name, value in options.items():
        flag = name.replace("_", "-")
        is_switch = isinstance(value, bool)
        command.append(f"--{'' if value else 'no-'}{flag}" if is_switch else f"--{flag}={value}")
    environment = {name: value for name, value in os.environ.items() if name != "RAMET_API_KEY"}
    start = time.perf_counter()
    with log.open("w") as sink:
        server = subprocess.Popen([*command, "--port", "0"], stderr=sink, env=environment)
    try:
        while "ready: serving" not in log.read_text():
            if server.poll() is not None:
                sys.exit(log.read_text())
            time.sleep(0.05)
        seconds = time.perf_counter() - start
        print(f"the server was ready {seconds:.1f} s after its launch", file=sys.stderr)
        yield re.search(r"listening on (\S+)", log.read_text())[1], psutil.Process(server.pid)
    finally:
        server.terminate()
        if server.wait():
            print(log.read_text()[-4000:], file=sys.stderr)


def count_output(reply: bytes) -> tuple[int, int]:
    """The chunks and the generated tokens in a reply that has its usage, streamed or whole."""
    events = [json.loads(text) for text in re.findall(rb"^(?:data: )?(\{.*)", reply, re.MULTILINE)]
    assert "usage" in events[-1], events[-1]
    chunks = sum(bool(event.get("choices")) for event in events)
    return chunks, events[-1]["usage"]["completion_tokens"]


def client(url: str, route: str, bodies: list[dict], at_once: int, barrier) -> tuple:
    """When it began and ended, by a clock that all processes share, and what it read."""

    async def post(session: aiohttp.ClientSession, body: bytes) -> bytes:
        async with session.post(route, data=body) as reply:
            assert reply.status == 200, await reply.text()
            return await reply.read()

    async def send_all(written: list[bytes]) -> tuple:
        connector = aiohttp.TCPConnector(limit=at_once)
        settings = {"timeout": aiohttp.ClientTimeout(), "read_bufsize": 2**20}
        settings["headers"] = {"content-type": "application/json"}
        async with aiohttp.ClientSession(url, connector=connector, **settings) as session:
            barrier.wait()
            start = time.monotonic()
            replies = await asyncio.gather(*(post(session, body) for body in written))
            return start, time.monotonic(), replies

    start, end, replies = asyncio.run(send_all([json.dumps(body).encode() for body in bodies]))
    barrier.wait()  # Parsing must not take a core from the server.
    counts = list(map(count_output, replies))
    return start, end, sum(chunks for chunks, _ in counts), sum(tokens for _, tokens in counts)


@contextmanager
def posting(url: str, clients: int):
    """Yields what posts bodies from several processes, and returns seconds, chunks and tokens."""
    with SPAWN.Manager() as manager, ProcessPoolExecutor(clients, SPAWN) as pool:

        def post_all(route: str, bodies: list[dict], at_once: int = 0) -> tuple[float, int, int]:
            barrier, each = manager.Barrier(clients), -(-at_once // clients)
            shares = [bodies[first::clients] for first in range(clients)]
            calls = [pool.submit(client, url, route, share, each, barrier) for share in shares]
            try:
                for call in as_completed(calls):
                    call.result()
            finally:
                barrier.abort()  # Or the others would wait for one that has failed.
            starts, ends, chunks, tokens = zip(*(call.result() for call in calls), strict=True)
            return max(ends) - min(starts), sum(chunks), sum(tokens)

        yield post_all


def time_server(url: str, server: psutil.Process, offline: dict[str, float], clients: int) -> float:
    """Prints a line for each workload, and returns the worst ratio."""
    with posting(url, clients) as post_all:

        def run(requests: list[workloads.Request], salt: str) -> tuple[float, float]:
            common = {"ignore_eos": True, "logprobs": 0, "cache_salt": salt} | STREAMED
            bodies = [{"prompt": r.prompt, "max_tokens": r.output_tokens} for r in requests]
            seconds, chunks, tokens = post_all("/v1/completions", [b | common for b in bodies])
            assert tokens == sum(request.output_tokens for request in requests)
            return seconds, tokens / chunks

        print(f"{'seconds':16} {'LLM':>7} {'HTTP':>7} {'ratio':>7} {'HTTP CPU':>9}  tokens a chunk")
        ratios = []
        for name, baseline in offline.items():
            run(warm_up_requests(name), f"warm-up for {name}")  # Salts keep the caches apart.
            requests, cpu_before = workloads.load(name), sum(server.cpu_times()[:2])
            seconds, per_chunk = run(requests, name)
            cpu = sum(server.cpu_times()[:2]) - cpu_before
            ratios.append(seconds / baseline)
            times = f"{baseline:7.2f} {seconds:7.2f} {ratios[-1]:7.3f} {cpu:9.2f}"
            print(f"{name:16} {times}  {per_chunk:.1f}", flush=True)
    return max(ratios)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a shape, such as qwen3-0.6b, or a model's folder")
    parser.add_argument("--tokenizer", type=Path, help="a folder. Default: a made-up one")
    parser.add_argument(
        "--workloads", nargs="+", choices=workloads.WORKLOADS, default=["batch", "rollout_math"]
    )
    parser.add_argument("--clients", type=int, default=4, help="the number of client processes")
    arguments = parser.parse_args()

    with ProcessPoolExecutor(1, SPAWN) as pool:
        folder, offline = pool.submit(time_llm, arguments.model, arguments.workloads).result()
    with tempfile.TemporaryDirectory() as scratch:
        vocab_size = json.loads((folder / "config.json").read_text())["vocab_size"]
        tokenizer = arguments.tokenizer or write_tokenizer(Path(scratch), vocab_size)
        with serving(Path(scratch) / "log", folder, tokenizer=tokenizer) as (url, server):
            return int(time_server(url, server, offline, arguments.clients) > MOST_RATIO)


if __name__ == "__main__":
    sys.exit(main())
