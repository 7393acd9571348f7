"""Keeps a CPU model's float32 matrices in 16 bits, where they fit, except while they change."""

from concurrent.futures import ThreadPoolExecutor

import torch

from ramet.kernels.cpu_linear import PackedMatrix
from ramet.models.weights import Weights
from ramet.runner.region import Region

MOST_THREADS = 8  # Each holds a copy of a matrix.


class WeightPacking:
    def __init__(self, weights: Weights, region: Region) -> None:
        self._layers, self._output = weights.packed_layers, weights.packed_output
        self._region = region

    def pack(self) -> None:
        """The weights must be whole and awake."""
        with ThreadPoolExecutor(min(torch.get_num_threads(), MOST_THREADS)) as threads:
            list(threads.map(self._pack_layer, self._layers))
        self._output.pack()  # Its floats stay, as they may be the embedding too.

    def unpack(self) -> None:
        for each in self._layers:
            each.unpack()
        self._output.discard()

    def discard(self) -> None:
        for each in (*self._layers, self._output):
            each.discard()

    def _pack_layer(self, layer: PackedMatrix) -> None:
        if layer.pack():
            self._region.release(layer.matrix)
