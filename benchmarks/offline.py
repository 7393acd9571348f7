"""Time Ramet on the offline workloads, beside vLLM's recorded figure and the floor.

    python benchmarks/offline.py qwen3-0.6b

It needs an H100 for the figures to compare. Each workload is warmed up, then timed on each seed
with an empty prefix cache. Samples from the timed runs are then scored again with Transformers.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import rescoring
import workloads
from floor import floor_seconds
from ramet import LLM, SamplingParams

NAMES = ("rerank", "rollout_math", "rollout_context", "batch", "single")
# vLLM 0.26.0 on an H100 80GB HBM3, by run_vllm.py: the mean of seeds 0 and 1. Its "fp8" figures
# are its best of the precisions tried, which at 0.6B is mostly bf16.
VLLM_SECONDS = {
    "qwen3-0.6b": {"bf16": (1.83, 9.18, 14.14, 7.87, 0.98), "fp8": (1.83, 9.18, 13.91, 7.87, 0.98)},
    "qwen3-8b": {
        "bf16": (12.09, 20.79, 25.49, 18.31, 3.43),
        "fp8": (8.54, 16.65, 22.42, 13.78, 2.33),
    },
}
PRECISIONS = {"bf16": {}, "fp8": {"quantization": "fp8", "kv_cache_dtype": "fp8"}}
VALUE_BYTES = {"bf16": 2, "fp8": 1}


def random_checkpoint(shape: str) -> Path:
    folder = Path(tempfile.gettempdir()) / f"ramet-{shape}"
    if not folder.exists():
        partial = folder.with_name(folder.name + "-partial")
        script = Path(__file__).with_name("random_checkpoint.py")
        subprocess.run([sys.executable, script, shape, partial], check=True)
        partial.rename(folder)
    return folder


def run(llm: LLM, requests: list[workloads.Request]) -> tuple[float, list[rescoring.Sample]]:
    """The time taken, and each request's sample."""
    llm.reset_prefix_cache()
    prompts, labels = [request.prompt for request in requests], list(workloads.LABEL_TOKENS)
    scoring = requests[0].output_tokens == 0
    start = time.perf_counter()
    if scoring:
        scores = llm.score_labels(prompts, labels, use_tqdm=False)
        seconds = time.perf_counter() - start
        return seconds, [
            rescoring.Sample(*pair, labels=labels)
            for pair in zip(prompts, scores.logprobs, strict=True)
        ]
    params = [
        SamplingParams(max_tokens=r.output_tokens, ignore_eos=True, logprobs=0, detokenize=False)
        for r in requests
    ]
    outputs = [result.outputs[0] for result in llm.generate(prompts, params, use_tqdm=False)]
    seconds = time.perf_counter() - start
    assert [len(o.token_ids) for o in outputs] == [r.output_tokens for r in requests]
    return seconds, [
        rescoring.Sample(prompt, output.token_logprobs, output.token_ids)
        for prompt, output in zip(prompts, outputs, strict=True)
    ]


def pick(samples: list[rescoring.Sample]) -> list[rescoring.Sample]:
    """A few, from the first request (the highest slots) to the last."""
    places = np.linspace(0, len(samples) - 1, 32 if samples[0].labels else 4, dtype=int)
    return [samples[place] for place in np.unique(places)]


def time_workloads(
    llm: LLM, shape: str, precision: str, names: list[str], seeds: list[int]
) -> dict[str, list]:
    titles = f"{'seconds':16} {'Ramet':>7} {'vLLM':>7} {'floor':>7} {'speed-up':>9}"
    print(f"{titles}  each seed (over its floor)")
    samples = {}
    for name in names:
        warm_up = workloads.load(name, seed=99)[:200]
        run(llm, [workloads.Request(r.prompt, min(r.output_tokens, 8)) for r in warm_up])
        times, runs = zip(*(run(llm, workloads.load(name, seed)) for seed in seeds), strict=True)
        samples[name] = [sample for of_seed in runs for sample in pick(of_seed)]
        mean, peer = np.mean(times), VLLM_SECONDS[shape][precision][NAMES.index(name)]
        size = VALUE_BYTES[precision]
        floors = [floor_seconds(shape, name, size, size, seed) for seed in seeds]
        each = " ".join(f"{t:.3f} ({t / f:.3f})" for t, f in zip(times, floors, strict=True))
        floor = np.mean(floors)
        print(
            f"{name:16} {mean:7.2f} {peer:7.2f} {floor:7.2f} {peer / mean:8.2f}x  {each}",
            flush=True,
        )
    return samples


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=VLLM_SECONDS)
    parser.add_argument("--precision", choices=PRECISIONS, default="bf16")
    parser.add_argument("--workloads", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--options", type=json.loads, default={}, help="engine options, as JSON")
    arguments = parser.parse_args()

    folder, precision = random_checkpoint(arguments.shape), arguments.precision
    start = time.perf_counter()
    with LLM(folder, **PRECISIONS[precision], **arguments.options) as llm:
        print(f"{arguments.shape} {precision}: started in {time.perf_counter() - start:.1f} s")
        samples = time_workloads(
            llm, arguments.shape, precision, arguments.workloads, arguments.seeds
        )

    errors = rescoring.compare(folder, samples, fp8=precision == "fp8")
    return 0 if rescoring.report(errors, precision) else 1


if __name__ == "__main__":
    sys.exit(main())
