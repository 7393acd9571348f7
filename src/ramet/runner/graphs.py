"""CUDA graphs of a function of one size, which reads all else from buffers on the device."""

import bisect
from collections.abc import Callable
from typing import Any

import torch


def graph_sizes(largest: int) -> list[int]:
    """Powers of two up to 8, then sizes that pad a step by an eighth at most."""
    sizes = [1, 2, 4, 8]
    while sizes[-1] < largest:
        sizes.append(sizes[-1] + max(8, 1 << (sizes[-1].bit_length() - 4)))
    return [size for size in sizes if size < largest] + [largest]


class Graphs:
    def __init__(self, run: Callable[[int], None], sizes: list[int], pool: Any) -> None:
        """Capture on the current stream. `run` must have run eagerly on it, to start cuBLAS."""
        self._sizes = sizes
        self._graphs = [torch.cuda.CUDAGraph() for _ in sizes]
        # Largest first, so that the others fit in its memory.
        for size, graph in zip(reversed(sizes), reversed(self._graphs), strict=True):
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                run(size)
            finally:
                graph.capture_end()

    def __call__(self, size: int) -> None:
        self._graphs[bisect.bisect_left(self._sizes, size)].replay()
