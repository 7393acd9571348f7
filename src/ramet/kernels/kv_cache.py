"""One layer's keys and values."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, slots=True)
class LayerCache:
    entries: Tensor  # [slots, kv_heads, 2, head_dim]: a key, then a value.
    scales: Tensor | None = None  # [slots, kv_heads, 2] float32, if the entries are FP8.

    def read_plain(self, slots: Tensor, dtype: torch.dtype) -> Tensor:
        entries = self.entries.index_select(0, slots)
        if self.scales is None:
            return entries
        return (entries.float() * self.scales.index_select(0, slots)[..., None]).to(dtype)
