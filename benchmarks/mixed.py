"""Time chat while long documents arrive, with the server's default scheduling, on an H100.

    python benchmarks/mixed.py

Then check that a fixed prefill share is met, by the clock and not by the engine's own account.
"""

import argparse
import asyncio
import json
import time

import numpy as np

import workloads
from offline import random_checkpoint
from ramet import AsyncLLM, SamplingParams
from ramet.api.fairness import SERVING_DEFAULTS

# vLLM 0.26.0 with its default of 8,192 tokens a step, by run_vllm.py.
VLLM_MS = {
    "chat_ttft_p50": 38,
    "chat_ttft_p99": 1954,
    "chat_itl_mean": 11.2,
    "chat_itl_p999": 389,
    "document_ttft_mean": 1346,
}


async def stream(llm: AsyncLLM, request: workloads.Request, start: float) -> list[float]:
    """Each token's arrival time, since `start`."""
    await asyncio.sleep(start + request.arrival_s - time.perf_counter())
    params = SamplingParams(
        max_tokens=request.output_tokens, ignore_eos=True, logprobs=0, detokenize=False
    )
    times = []
    async for delta in llm.stream(request.prompt, params):
        times += [time.perf_counter() - start] * len(delta.token_ids)
    return times


async def play(llm: AsyncLLM, requests: list[workloads.Request]) -> list[list[float]]:
    await llm.reset_prefix_cache()
    start = time.perf_counter()
    return await asyncio.gather(*(stream(llm, request, start) for request in requests))


async def measure_share(llm: AsyncLLM, share: float) -> float:
    """From one decode's token gaps: while a document is prefilled, and just before and after."""
    await llm.set_prefill_fairness(share)
    rng, arrival = np.random.default_rng(0), 0.7
    decodes = [workloads.Request(rng.integers(9999, size=100).tolist(), 300) for _ in range(16)]
    document = workloads.Request(rng.integers(9999, size=16_000).tolist(), 1, arrival)
    [done], times, *_ = await play(llm, [document, *decodes])
    gaps, ends = np.diff(times), np.array(times[1:])
    contended = (ends > arrival + 0.02) & (ends <= done)
    alone = gaps[~contended & (ends > arrival - 0.3) & (ends < done + 0.3)]
    return float(1 - np.median(alone) / gaps[contended].mean())


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="qwen3-8b")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--options", type=json.loads, default={}, help="engine options, as JSON")
    arguments = parser.parse_args()

    options = SERVING_DEFAULTS.given() | arguments.options
    with AsyncLLM(random_checkpoint(arguments.shape), **options) as llm:
        await play(llm, [r for r in workloads.load("mixed", seed=99) if r.arrival_s < 2.5])
        for seed in arguments.seeds:
            requests = workloads.load("mixed", seed)
            figures = workloads.latency_summary(requests, await play(llm, requests))
            print(f"{f'ms, seed {seed}':20} {'Ramet':>8} {'vLLM':>8}")
            for name, peer in VLLM_MS.items():
                print(f"{name:20} {figures[name]:8.1f} {peer:8.1f}")
        for share in (0.2, 0.5, 0.8):
            print(f"share {share}: measured {await measure_share(llm, share):.3f}")


if __name__ == "__main__":
    asyncio.run(main())
