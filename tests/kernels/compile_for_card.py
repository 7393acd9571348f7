"""Compile a model's kernels for a GPU that need not be there, and print their shared memory.

python compile_for_card.py FOLDER CAPABILITY OPTIONS_AS_JSON
"""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import triton
from triton.backends.compiler import GPUTarget

from ramet.api.options import EngineOptions
from ramet.engine.warm_up import warm_up_rounds
from ramet.kernels import launch
from ramet.models.checkpoint import locate
from ramet.runner.core import Runner
from ramet.scheduler.core import Scheduler


def main(folder, capability, settings):
    shared_bytes = {}

    def compile_only(kernel, grid):
        def call(*arguments, **options):
            used = kernel.run(*arguments, grid=grid, warmup=True, **options).metadata.shared
            shared_bytes[kernel.__name__] = max(used, shared_bytes.get(kernel.__name__, 0))

        return call

    card = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(card)
    triton.JITFunction.__getitem__ = compile_only
    launch.uses_triton = lambda tensor: True
    launch.generation = lambda device: capability // 10

    options = EngineOptions(model=folder, device="cpu", kv_cache_tokens=256, **settings)
    runner = Runner(options, locate(folder))
    requests = warm_up_rounds(64)
    # Many tokens take other tiles.
    for request in [*requests, replace(requests[0], prompt=np.zeros(200, np.int32))]:
        scheduler = Scheduler(runner.limits, runner.tiling, max_rows=1, max_step_tokens=256)
        scheduler.add(request)
        plan = scheduler.plan()
        runner.sample(plan, runner.forward(plan))
    print(json.dumps(shared_bytes))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3]))
