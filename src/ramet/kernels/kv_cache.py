"""One layer's keys and values."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ramet.kernels.quantization import FP8
from ramet.kernels.selection import Selection, select


@dataclass(frozen=True, slots=True)
class LayerCache:
    entries: Tensor  # [slots, kv_heads, 2, head_dim]: a key, then a value.
    scales: Tensor | None = None  # [slots, kv_heads, 2] float32, if the entries are FP8.

    def read_plain(self, slots: Selection, dtype: torch.dtype) -> Tensor:
        entries = select(self.entries, slots)
        if self.scales is None:
            return entries
        return (entries.float() * select(self.scales, slots)[..., None]).to(dtype)


def allocate_cache(
    shape: tuple[int, int, int, int],  # Layers, slots, KV heads, head_dim.
    dtype: torch.dtype,
    allocate: Callable[[tuple[int, ...], torch.dtype], Tensor],
) -> list[LayerCache]:
    pairs = (*shape[:3], 2)
    entries = allocate((*pairs, shape[3]), dtype)
    if dtype != FP8:
        return [LayerCache(layer) for layer in entries]
    return [LayerCache(*each) for each in zip(entries, allocate(pairs, torch.float32), strict=True)]
