"""A small product with few rows, whose weights reach shared memory before its inputs exist.

A program takes one slice of the inputs whole. Longer rows give a part for each slice.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from ramet.kernels import launch
from ramet.kernels.bulk_linear import (
    BulkTile,
    by_row,
    empty_total,
    gate_halves,
    load_weight_tile,
    multiply_tiles,
    stacked_weight_rows,
)
from ramet.kernels.launch import await_previous
from ramet.kernels.product import Product
from ramet.kernels.quantization import Rows, empty_rows

SLICE_BYTES = 1024
TILE_OUTPUTS = 64


@dataclass(frozen=True, slots=True)
class ResidentTile:
    rows: int


def resident_linear(
    x: Rows, weight: Rows, bias: Tensor | None, dtype: torch.dtype, tile: ResidentTile, gate: bool
) -> Product:
    """With `gate`, there must be one slice."""
    (rows, inputs), halves = x.values.shape, 2 if gate else 1
    outputs, width = len(weight.values) // halves, TILE_OUTPUTS // halves
    slices = triton.cdiv(inputs * x.values.itemsize, SLICE_BYTES)
    out = empty_rows(x.values, outputs, dtype, slices)
    shape = BulkTile(tile.rows, TILE_OUTPUTS, SLICE_BYTES, stages=1)
    _resident_kernel[(triton.cdiv(rows, tile.rows), triton.cdiv(outputs, width), slices)](
        *shape.describe(x.values, weight.values, halves), x.scales, weight.scales, bias, out,
        rows, outputs, width, **launch.overlap_options(out.device),
    )  # fmt: skip
    return Product(out, slices)


@triton.jit(do_not_specialize=["rows"])
def _resident_kernel(
    x_tiles, weight_tiles, x_scales_ptr, weight_scales_ptr, bias_ptr, out_ptr, rows, outputs,
    WIDTH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    BLOCK_M: tl.constexpr = x_tiles.block_shape[0]
    GATE: tl.constexpr = len(weight_tiles.block_shape) == 3
    BLOCK_N: tl.constexpr = 2 * WIDTH if GATE else WIDTH
    first_row, first_output = tl.program_id(0) * BLOCK_M, tl.program_id(1) * WIDTH
    part = tl.program_id(2)
    first_input = part * x_tiles.block_shape[1]
    m = first_row + tl.arange(0, BLOCK_M)
    n = stacked_weight_rows(first_output, outputs, WIDTH, BLOCK_N)
    if weight_scales_ptr is not None:
        weight_scales = tl.load(weight_scales_ptr + n)
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + n, part == 0, 0.0).to(tl.float32)
    weight = load_weight_tile(weight_tiles, first_output, first_input, BLOCK_N)
    await_previous(OVERLAP)

    if x_scales_ptr is not None:
        x_scales = tl.load(x_scales_ptr + tl.minimum(m, rows - 1))
    x = x_tiles.load([first_row, first_input])
    result = by_row(multiply_tiles(x, weight, empty_total(x_tiles, BLOCK_N)), BLOCK_M)
    if x_scales_ptr is not None:
        result = result * x_scales[:, None] * weight_scales[None, :]
    if bias_ptr is not None:
        result += bias[None, :]
    if GATE:
        result = gate_halves(result, OVERLAP and out_ptr.dtype.element_ty != tl.float16)
    columns = first_output + tl.arange(0, WIDTH)[None, :]
    cells = out_ptr + (part * rows + m[:, None]) * outputs + columns
    tl.store(cells, result, (m[:, None] < rows) & (columns < outputs))
