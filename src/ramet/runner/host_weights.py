"""A model's weights on a CPU, whose float32 matrices are packed into 16 bits where they fit."""

import ctypes
import threading
from bisect import bisect
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from ramet.kernels.cpu_linear import Packable, pack
from ramet.models.weights import Weights
from ramet.runner.region import Region

MOST_THREADS = 8  # Each holds a copy of a matrix.


class HostWeights:
    def __init__(self, weights: Weights, region: Region) -> None:
        self._region, self._releasable = region, set(weights.packable)
        self._matrices = sorted({*weights.packable, weights.packable_output}, key=_address)
        # The rows that are newer than the packed form.
        self._rewritten = {each: np.zeros(len(each.matrix), np.bool_) for each in self._matrices}
        self._changed = True

    def note_written(self, part: Tensor) -> None:
        self._changed = True
        if after := bisect(self._matrices, part.data_ptr(), key=_address):
            owner = self._matrices[after - 1]  # If `part` lies beyond it, no row is marked.
            first = (part.data_ptr() - _address(owner)) // owner.matrix[0].nbytes
            self._rewritten[owner][first : first + len(part)] = True
            if self._rewritten[owner].all():
                owner.packed = None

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
        self._pack(filter(self._is_outdated, self._matrices))  # If a helper has failed.
        self._changed = False
        _trim_heap()

    def discard(self) -> None:
        for each in self._matrices:
            each.packed = None
        self._region.unmap()
        _trim_heap()

    def _is_outdated(self, each: Packable) -> bool:
        return each.packed is not None and bool(self._rewritten[each].any())

    @torch.inference_mode()
    def _pack(self, matrices: Iterable[Packable]) -> None:
        """An interruption at any point leaves each matrix right, or still marked as outdated."""
        for each in matrices:
            if each.packed and self._is_outdated(each):
                kept = torch.from_numpy(~self._rewritten[each])
                each.matrix[kept] = each.packed.unpacked()[kept]
                each.packed = None
            if each.packed is None:
                self._rewritten[each][:] = False
                each.packed = pack(each.matrix)
            if each.packed and each in self._releasable:
                self._region.release(each.matrix)


def _address(each: Packable) -> int:
    return each.matrix.data_ptr()


def _trim_heap() -> None:
    """The C library would keep the memory of matrices that were freed."""
    ctypes.CDLL(None).malloc_trim(0)
