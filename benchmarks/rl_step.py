"""Time what an RL step adds to generation: updating, sleeping and waking an FP8 engine.

    python benchmarks/rl_step.py qwen3-8b

The trainer's tensors are on the engine's card: first in the engine's process, then in another,
which sends them by CUDA IPC. A checkpoint folder can stand in for the shape.
"""

import argparse
import json
import multiprocessing
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import torch

from ramet.models.checkpoint import read_weights, weight_files
from ramet.rollout.buckets import DEFAULT_BUCKET_BYTES, Unpacker, pack
from ramet.rollout.ipc import open_bucket, share_bucket

OPTIONS = {"quantization": "fp8", "kv_cache_dtype": "fp8", "gpu_memory_utilization": 0.5}
GIB = 2**30
ROUNDS = 3


def training_device() -> torch.device:
    return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def load_tensors(folder: Path) -> dict[str, torch.Tensor]:
    device = training_device()
    return {name: tensor.to(device) for name, tensor in read_weights(weight_files(folder))}


def run_trainer(folder: Path, engine: Connection) -> None:
    """Sends its weights whenever it is asked to, with a new shared bucket each time."""
    weights = load_tensors(folder)
    engine.send("loaded")
    while engine.recv():
        bucket, handle = share_bucket(DEFAULT_BUCKET_BYTES, training_device())
        engine.send(handle)
        for pieces in pack(weights.items(), bucket):
            engine.send(pieces)
            engine.recv()
        engine.send(None)
        engine.recv()
        del bucket
        engine.send("freed")


def update_by_ipc(llm, trainer: Connection) -> None:
    trainer.send(True)
    bucket, unpacker = open_bucket(trainer.recv(), training_device()), Unpacker()
    llm.begin_weight_update()
    while pieces := trainer.recv():
        llm.load_weights(unpacker.unpack(pieces, bucket))
        trainer.send("read")
    llm.finish_weight_update()
    del bucket
    trainer.send("closed")
    trainer.recv()


def seconds(action: Callable[[], object]) -> float:
    """Each call that is timed here waits for the device itself."""
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def used_bytes() -> int:
    free, total = torch.cuda.mem_get_info()
    return total - free


class Probe:
    """A small rollout from an empty cache, which must come out the same every time."""

    def __init__(self, llm) -> None:
        from triton import knobs

        from ramet import SamplingParams

        self._llm, self._compiled = llm, []
        self._prompts = np.random.default_rng(0).integers(0, llm.limits.vocab_size, (8, 128))
        self._params = SamplingParams(
            n=4, seed=0, max_tokens=16, ignore_eos=True, logprobs=0, detokenize=False
        )
        self._expected = self._generate()[1]
        self.all_equal = True
        knobs.runtime.jit_post_compile_hook = lambda **kernel: self._compiled.append(kernel)

    def check(self) -> str:
        taken, logprobs = self._generate()
        gap = np.abs(logprobs - self._expected).max()
        self.all_equal &= bool(gap == 0)
        verdict = "equal" if gap == 0 else f"DIFFER by up to {gap:.2g}"
        return f"generation {taken:.3f} s, {len(self._compiled)} compilations, logprobs {verdict}"

    def _generate(self) -> tuple[float, np.ndarray]:
        self._llm.reset_prefix_cache()
        start = time.perf_counter()
        results = self._llm.generate(self._prompts, self._params, use_tqdm=False)
        taken = time.perf_counter() - start
        return taken, np.array([o.token_logprobs for r in results for o in r.outputs])


def time_waking(llm, label: str, update: Callable[[], object], probe: Probe) -> None:
    for _ in range(ROUNDS):
        llm.sleep(2)
        stages = lambda: llm.wake_up(["weights"]), update, lambda: llm.wake_up(["kv_cache"])
        times = [seconds(stage) for stage in stages]
        parts = " + ".join(f"{taken:.3f}" for taken in times)
        print(f"wake, update {label}, wake: {parts} = {sum(times):.3f} s; {probe.check()}")


def measure(folder: Path, options: dict, trainer: Connection) -> bool:
    from ramet import LLM

    weights, on_gpu = load_tensors(folder), torch.cuda.is_available()
    trainer.recv()  # Its memory must not be counted as the engine's.
    print(f"each trainer holds {sum(t.nbytes for t in weights.values()) / GIB:.1f} GiB")
    before, start = used_bytes() if on_gpu else 0, time.perf_counter()
    with LLM(folder, **options) as llm:
        print(f"the engine started in {time.perf_counter() - start:.1f} s")
        probe = Probe(llm)
        print(f"before any update: {probe.check()}")
        for _ in range(ROUNDS):
            taken = seconds(lambda: llm.update_weights(weights))
            print(f"update_weights: {taken:.3f} s; {probe.check()}")
        if on_gpu:
            awake, taken = used_bytes() - before, seconds(lambda: llm.sleep(2))
            asleep = used_bytes() - before
            print(
                f"sleep(2): {taken:.3f} s, from {awake / GIB:.2f} to {asleep / GIB:.2f} GiB, "
                f"{1 - asleep / awake:.1%} freed"
            )
        time_waking(llm, "in this process", lambda: llm.update_weights(weights), probe)
        time_waking(llm, "by IPC", lambda: update_by_ipc(llm, trainer), probe)
    return probe.all_equal


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", help="qwen3-0.6b, qwen3-8b or a folder")
    parser.add_argument("--options", type=json.loads, default={}, help="engine options, as JSON")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)

    if not (folder := Path(arguments.shape)).is_dir():
        from offline import random_checkpoint

        folder = random_checkpoint(arguments.shape)
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    trainer = context.Process(target=run_trainer, args=(folder, theirs), daemon=True)
    trainer.start()
    theirs.close()  # So that the trainer's death is an error here, and not a hang.
    all_equal = measure(folder, OPTIONS | arguments.options, ours)
    ours.send(False)
    trainer.join()
    return 0 if all_equal else 1


if __name__ == "__main__":
    sys.exit(main())
