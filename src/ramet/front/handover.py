"""Cuts new weights into parts that another thread can safely read."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from ramet.engine.weight_sources import WeightSource, normalise

Part = Path | list[tuple[str, Tensor]]


def parts_of(weights: WeightSource) -> Iterator[Part]:
    """To be read in the caller's thread, each part only once the one before has been written.

    A trainer's generator may need that thread's device, stream and collectives, and may reuse
    its buffer.
    """
    source = normalise(weights)
    if isinstance(source, Path):
        return iter([source])
    if isinstance(source, list):
        return map(_computed, [source])
    return map(lambda pair: _computed([pair]), source)  # noqa: C417  A loop would keep the last.


def _computed(pairs: list[tuple[str, Tensor]]) -> Part:
    for device in {tensor.device for _, tensor in pairs if isinstance(tensor, Tensor)}:
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()
    return pairs
