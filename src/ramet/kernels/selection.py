"""Rows of a tensor, chosen once for all layers. Neighbouring rows need no copy."""

import torch
from torch import Tensor

Selection = slice | Tensor


def selection_of(indices: Tensor) -> Selection:
    first = int(indices[0]) if len(indices) else 0
    in_a_run = torch.equal(indices.long(), torch.arange(first, first + len(indices)))
    return slice(first, first + len(indices)) if in_a_run else indices.long()


def select(tensor: Tensor, rows: Selection) -> Tensor:
    return tensor[rows] if isinstance(rows, slice) else tensor.index_select(0, rows)
