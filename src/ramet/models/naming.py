"""The other names under which checkpoints and trainers give a model's tensors."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor

from ramet.api.errors import ModelError

_STACKED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(_scale_inv|_scale)?")
_NUMBERED = re.compile(r"(\.experts\.\d+\.)w([123])\.")
_BY_NUMBER = {"1": "gate", "2": "down", "3": "up"}  # As Mixtral's files have them.


@dataclass(frozen=True, slots=True)
class Naming:
    rename: Callable[[str], str] = str
    tied: Mapping[str, str] = field(default_factory=dict)  # To the name of the same tensor.
    unused: tuple[str, ...] = ()  # Patterns of tensors that are passed over.
    experts: int = 0
    fused: Mapping[str, Mapping[str, int]] = field(default_factory=dict)  # To each part's rows.

    def parts(self, name: str, tensor: Tensor) -> list[tuple[str, Tensor]]:
        """Under the names of their places. Stacked matrices and experts come apart, as views."""
        kept_as = _NUMBERED.sub(lambda m: f"{m[1]}{_BY_NUMBER[m[2]]}_proj.", self.rename(name))
        if rows := self.fused.get(kept_as):
            *starts, _ = accumulate(rows.values())  # Each place checks the shape of its part.
            return list(zip(rows, torch.atleast_1d(tensor).tensor_split(starts), strict=True))
        if not self.experts or not (stacked := _STACKED.fullmatch(kept_as)):
            return [(kept_as, tensor)]
        prefix, matrices, ending = stacked[1], stacked[2].split("_"), stacked[3] or ""
        if tensor.ndim != 3 or len(tensor) != self.experts or tensor.shape[1] % len(matrices):
            raise ModelError(
                f"weight {name} has shape {list(tensor.shape)}, but the config needs "
                f"the {' and '.join(matrices)} matrices of {self.experts} experts"
            )
        return [
            (f"{prefix}.{expert}.{matrix}_proj.weight{ending}", part)
            for expert, whole in enumerate(tensor)
            for matrix, part in zip(matrices, whole.chunk(len(matrices)), strict=True)
        ]

    def is_unused(self, name: str) -> bool:
        derived = name.endswith("rotary_emb.inv_freq")
        return derived or any(re.search(pattern, name) for pattern in self.unused)
