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
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import aiohttp
import psutil
import tokenizers

import workloads

MOST_RATIO = 1.25
SPAWN = multiprocessing.get_context("spawn")


def write_tokenizer(folder: Path, vocab_size: int) -> Path:
    """Byte-level BPE: all bytes, then words of two to four letters, with and without a space."""
    tokens, merges = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), []
    letters = "abcdefghijklmnopqrstuvwxyz"
    stems = itertools.chain("\u0120" + letters, map(tokens.__getitem__, itertools.count(256)))
    for stem, letter in ((stem, letter) for stem in stems for letter in letters):
        if len(tokens) >= vocab_size:
            break
        tokens.append(stem + letter)
        merges.append((stem, letter))
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({token: index for index, token in enumerate(tokens)}, merges)
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return folder


def warm_up_requests(name: str) -> list[workloads.Request]:
    requests = workloads.load(name, seed=99)[:200]
    return [workloads.Request(r.prompt, min(r.output_tokens, 8)) for r in requests]


def time_llm(model: str, names: list[str]) -> tuple[Path, dict[str, float]]:
    """Runs in a process of its own, so that the server finds the device empty."""
    import offline  # Brings in torch, which the clients' processes do not need.

    folder = Path(model) if Path(model).is_dir() else offline.random_checkpoint(model)
    seconds = {}
    with offline.LLM(folder) as llm:
        for name in names:
            offline.run(llm, warm_up_requests(name))
            seconds[name], _ = offline.run(llm, workloads.load(name))
    return folder, seconds


@contextmanager
def serving(folder: Path, tokenizer: Path, log: Path):
    """The server's address and its process, once it is ready."""
    command = [sys.executable, "-m", "ramet", "serve", folder, "--tokenizer", tokenizer]
    environment = {name: value for name, value in os.environ.items() if name != "RAMET_API_KEY"}
    start = time.perf_counter()
    with log.open("w") as sink:
        server = subprocess.Popen([*command, "--port", "0"], stderr=sink, env=environment)
    try:
        while "ready: serving" not in log.read_text():
            if server.poll() is not None:
                sys.exit(log.read_text())
            time.sleep(0.05)
        print(f"the server was ready {time.perf_counter() - start:.1f} s after its launch")
        yield re.search(r"listening on (\S+)", log.read_text())[1], psutil.Process(server.pid)
    finally:
        server.terminate()
        if server.wait():
            print(log.read_text()[-4000:], file=sys.stderr)


async def stream(session: aiohttp.ClientSession, request: workloads.Request, salt: str) -> int:
    """Reads one completion to its end, and returns its number of chunks."""
    body = {"prompt": request.prompt, "max_tokens": request.output_tokens, "cache_salt": salt}
    body |= {"ignore_eos": True, "logprobs": 0, "stream": True}
    chunks = tokens = characters = 0
    async with session.post("/v1/completions", json=body) as reply:
        assert reply.status == 200, await reply.text()
        async for line in reply.content:
            if line.startswith(b"data: {"):
                event = json.loads(line[6:])
                assert "error" not in event, event
                (choice,) = event["choices"]
                chunks += 1
                tokens += len(choice["logprobs"]["token_logprobs"])
                characters += len(choice["text"])
    assert (tokens, choice["finish_reason"]) == (request.output_tokens, "length") and characters
    return chunks


def client(url: str, requests: list[workloads.Request], salt: str, barrier) -> tuple:
    """When it began and ended, by a clock that all processes share, and the chunks it read."""

    async def send_all() -> tuple:
        connector = aiohttp.TCPConnector(limit=0)
        settings = {"timeout": aiohttp.ClientTimeout(), "read_bufsize": 2**20}
        async with aiohttp.ClientSession(url, connector=connector, **settings) as session:
            barrier.wait()
            start = time.monotonic()
            chunks = await asyncio.gather(*(stream(session, r, salt) for r in requests))
            return start, time.monotonic(), sum(chunks)

    return asyncio.run(send_all())


def time_server(url: str, server: psutil.Process, offline: dict[str, float], clients: int) -> float:
    """Prints a line for each workload, and returns the worst ratio."""
    with SPAWN.Manager() as manager, ProcessPoolExecutor(clients, SPAWN) as pool:
        barrier = manager.Barrier(clients)

        def run(requests: list[workloads.Request], salt: str) -> tuple[float, int]:
            shares = [requests[first::clients] for first in range(clients)]
            calls = [pool.submit(client, url, share, salt, barrier) for share in shares]
            starts, ends, chunks = zip(*(call.result() for call in calls), strict=True)
            return max(ends) - min(starts), sum(chunks)

        print(f"{'seconds':16} {'LLM':>7} {'HTTP':>7} {'ratio':>7} {'HTTP CPU':>9}  tokens a chunk")
        ratios = []
        for name, baseline in offline.items():
            run(warm_up_requests(name), f"warm-up for {name}")  # Salts keep the caches apart.
            requests, cpu_before = workloads.load(name), sum(server.cpu_times()[:2])
            seconds, chunks = run(requests, name)
            cpu = sum(server.cpu_times()[:2]) - cpu_before
            per_chunk = sum(request.output_tokens for request in requests) / chunks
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
        with serving(folder, tokenizer, Path(scratch) / "log") as (url, server):
            return int(time_server(url, server, offline, arguments.clients) > MOST_RATIO)


if __name__ == "__main__":
    sys.exit(main())
