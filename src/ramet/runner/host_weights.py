"""A model's weights on a CPU, whose float32 matrices are packed into 16 bits where they fit."""

import ctypes
import threading
from bisect import bisect
from collections.abc import Iterable

import torch
from torch import Tensor

from ramet.kernels.cpu_linear import PackedMatrix
from ramet.models.weights import Weights
from ramet.runner.region import Region

MOST_THREADS = 8  # Each holds a copy of a matrix.


class HostWeights:
    def __init__(self, weights: Weights, region: Region) -> None:
        self._output, self._region = weights.packed_output, region
        self._matrices = sorted([*weights.packed_layers, self._output], key=_address)
        self._changed = True

    def note_written(self, part: Tensor) -> None:
        self._changed = True
        if after := bisect(self._matrices, part.data_ptr(), key=_address):
            self._matrices[after - 1].note_written(part)

    def pack(self) -> None:
        """Must come between a write and the next step. The weights must be whole."""
        if not self._changed:
            return
        # Plain threads, since an executor refuses work once the main thread has ended.
        shared = iter(pending := list(self._matrices))
        count = min(torch.get_num_threads(), MOST_THREADS) - 1
        helpers = [threading.Thread(target=self._pack, args=[shared]) for _ in range(count)]
        try:
            for helper in helpers:
                helper.start()
            self._pack(shared)
        finally:
            pending.clear()
            for helper in filter(threading.Thread.is_alive, helpers):
                helper.join()
        self._pack(each for each in self._matrices if each.outdated)  # If a helper has failed.
        self._changed = False
        _trim_heap()

    def discard(self) -> None:
        for each in self._matrices:
            each.discard()
        self._region.unmap()
        _trim_heap()

    def _pack(self, matrices: Iterable[PackedMatrix]) -> None:
        for each in matrices:
            if each.pack() and each is not self._output:  # That may be the embedding too.
                self._region.release(each.matrix)


def _address(packed: PackedMatrix) -> int:
    return packed.matrix.data_ptr()


def _trim_heap() -> None:
    """The C library would keep the memory of matrices that were freed."""
    ctypes.CDLL(None).malloc_trim(0)
