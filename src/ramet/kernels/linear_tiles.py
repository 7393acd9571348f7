"""Which products Triton kernels take from cuBLAS, and in what tiles, as measured on an H100."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import torch

from ramet.kernels import launch
from ramet.kernels.bulk_linear import BulkTile
from ramet.kernels.quantization import FP8, SCALE_BLOCK, Rows
from ramet.kernels.resident_linear import SLICE_BYTES, ResidentTile

SMALL_WEIGHTS = 2**23  # Reading so few takes about as long as a launch.
# A product that is added has few outputs, and only slices can spread it over the card.
MOST_SLICES = {"gate": 1, "plain": 2, "add": 8}


@dataclass(frozen=True, slots=True)
class Tile:
    rows: int
    outputs: int
    inputs: int
    lanes: int  # Warps that each sum their own slice of the inputs.
    stages: int
    warps: int = 4
    prefetch: int = 2048  # Bytes of each weight row to fetch while the kernel before still runs.


STREAMING = BulkTile(64, 32, 512, stages=4, prefetch=2048)
# Each with how many of it a multiprocessor runs at a time.
LADDER = (
    (BulkTile(64, 16, 512, stages=4, prefetch=4096), 1),
    (STREAMING, 1),
    (BulkTile(64, 64, 256, stages=6), 1),
    (BulkTile(128, 64, 128, stages=8), 1),
    (BulkTile(128, 64, 128, stages=4), 2),
    (BulkTile(128, 128, 128, stages=3), 2),
)
LARGE = BulkTile(128, 256, 128, stages=3, warps=8, prefetch=0, persistent=True)
FEW_ROWS = BulkTile(16, 64, 256, stages=4, prefetch=4096)
NARROW = Tile(16, 8, 256, lanes=4, stages=4, prefetch=4096)


def choose_tile(x: Rows, weight: Rows, dtype: torch.dtype, *, gate: bool) -> Tile | BulkTile | None:
    """None leaves a product, whose result is of `dtype`, to PyTorch."""
    rows, values = len(x.values), weight.values
    if not launch.uses_triton(values):
        return None
    (outputs, inputs), card = values.shape, launch.multiprocessors(values.device)
    usable = _takes_bulk_tiles(x, weight, dtype)
    fills_the_card = 0.7 * card <= _count(STREAMING, rows, outputs) <= card
    if usable and rows <= 64 and not gate and fills_the_card and values.numel() > SMALL_WEIGHTS:
        return STREAMING
    if weight.scales is None:
        return _sixteen_bit_tile(rows, outputs, inputs, gate, card) if usable else None
    # PyTorch's scaled product is for FP8 on both sides, scaled by row, with a bfloat16 result.
    has_library = _is_by_row(x, weight) and values.dtype == FP8 and dtype == torch.bfloat16
    if usable:
        tile = _eight_bit_tile(rows, outputs, inputs, gate, card)
        return tile or (None if has_library else _bulk_tile(rows, outputs, card))
    if has_library and rows > 128:
        return None
    if not launch.has_large_tiles(values.device) or x.values.itemsize > 2:
        return Tile(64, 64, 64, lanes=1, stages=3)
    tile = _pointer_tile(rows, outputs, inputs, gate)
    return replace(tile, inputs=min(tile.inputs, SCALE_BLOCK))


def choose_resident_tile(
    x: Rows, weight: Rows, dtype: torch.dtype, use: Literal["plain", "gate", "add"]
) -> ResidentTile | None:
    if not _takes_bulk_tiles(x, weight, dtype) or weight.values.numel() > SMALL_WEIGHTS:
        return None
    rows, row_bytes = len(x.values), x.values.shape[1] * x.values.itemsize
    most_rows = 64 if use == "gate" or weight.scales is None else 128
    if rows > most_rows or row_bytes > SLICE_BYTES * MOST_SLICES[use]:
        return None
    return ResidentTile(16 if rows <= 16 else 32 if rows <= 32 else 64)


def choose_heads_tile(
    x: Rows, weight: Rows, dtype: torch.dtype, kv_heads: int, head_dim: int
) -> BulkTile | None:
    """For a QKV product that is large enough to gain from storing its own heads."""
    gains = len(x.values) >= 4096 and weight.values.numel() <= SMALL_WEIGHTS
    whole_heads = LARGE.outputs % head_dim == 0 and kv_heads * head_dim % LARGE.outputs == 0
    return LARGE if gains and whole_heads and _takes_bulk_tiles(x, weight, dtype) else None


def _is_by_row(x: Rows, weight: Rows) -> bool:
    return x.scales is not None and not weight.blockwise


def _takes_bulk_tiles(x: Rows, weight: Rows, dtype: torch.dtype) -> bool:
    values = weight.values
    hopper = launch.uses_triton(values) and launch.has_large_tiles(values.device)
    aligned = all(side % 16 == 0 for side in values.shape) and dtype.itemsize == 2
    return hopper and aligned and (weight.scales is None or _is_by_row(x, weight))


def _count(tile: BulkTile, rows: int, outputs: int) -> int:
    return -(-rows // tile.rows) * -(-outputs // tile.outputs)


def _bulk_tile(rows: int, outputs: int, multiprocessors: int) -> BulkTile:
    """The smallest of which the card runs all at a time, or that has room for all of few rows."""
    for tile, at_a_time in LADDER:
        is_widest = tile.outputs == tile.rows >= rows
        if is_widest or _count(tile, rows, outputs) <= at_a_time * multiprocessors:
            return tile
    return LARGE


def _sixteen_bit_tile(
    rows: int, outputs: int, inputs: int, gate: bool, multiprocessors: int
) -> Tile | BulkTile | None:
    if outputs <= 2048 and rows <= 32 and not gate:
        return NARROW if rows <= 16 else Tile(16, 16, 128, lanes=4, stages=5, prefetch=8192)
    tile = _bulk_tile(rows, outputs, multiprocessors)
    if inputs * outputs <= SMALL_WEIGHTS:
        if rows <= 16:
            return FEW_ROWS
        if rows <= 32 and not gate:
            return replace(FEW_ROWS, rows=32)
        return tile if gate or rows <= 256 or tile.rows == 64 else None
    if rows <= 16:
        narrow = Tile(16, 16, 64, lanes=4, stages=5) if inputs <= 4096 else None
        return Tile(16, 64, 128, lanes=1, stages=4, prefetch=512) if gate else narrow
    if rows <= 32 and not gate:
        return BulkTile(32, 64, 256, stages=6)
    if rows <= 64 or (tile.rows == 64 and inputs <= 4096):
        return tile
    return BulkTile(128, 64, 128, stages=8) if gate and rows <= 128 else None


def _eight_bit_tile(
    rows: int, outputs: int, inputs: int, gate: bool, multiprocessors: int
) -> Tile | BulkTile | None:
    """For scales by row. None where cuBLAS is faster."""
    tile = _bulk_tile(rows, outputs, multiprocessors)
    if inputs * outputs <= SMALL_WEIGHTS:
        if gate:
            return FEW_ROWS if rows <= 16 else tile
        few = rows <= (16 if outputs <= 2048 else 64)
        return _pointer_tile(rows, outputs, inputs, gate) if few else tile
    if gate and rows <= 16:
        return replace(FEW_ROWS, prefetch=512)
    if rows <= 64:
        return _pointer_tile(rows, outputs, inputs, gate)
    if rows <= 128:
        return tile
    if 192 < rows <= 256:  # At other heights these tiles would be much padding.
        return BulkTile(128, 128, 128, stages=6) if gate else tile
    rounds = _count(tile, rows, outputs) / multiprocessors
    return tile if gate and rows > 384 and rounds >= 0.85 * math.ceil(rounds) else None


def _pointer_tile(rows: int, outputs: int, inputs: int, gate: bool) -> Tile:
    """For eight-bit weights."""
    if rows > 256 or (gate and rows > 64 and inputs * outputs > SMALL_WEIGHTS):
        return Tile(128, 128, 128, lanes=1, stages=3, warps=8, prefetch=0)
    if gate:
        return Tile(64, 64, 128, lanes=1, stages=4, prefetch=512)
    if outputs <= 2048 and rows <= 16:
        return Tile(16, 16, 128, lanes=4, stages=5, prefetch=4096)
    # Wider tiles, once narrow ones would be more than the card can run at a time.
    if outputs * -(-rows // 64) > 4096:
        return Tile(64, 64, 256, lanes=1, stages=5)
    return Tile(64, 32, 256, lanes=1, stages=7)
