"""A matrix product whose tiles come through Hopper's copy engine, which costs no instructions."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ramet.kernels import launch
from ramet.kernels.activation import gated
from ramet.kernels.launch import await_previous, prefetch_rows
from ramet.kernels.quantization import Rows
from ramet.kernels.tile_scales import align_scales, scale_tile

_ROW_BLOCKS = tl.constexpr(8)  # Tiles that run together lie in this many, to share the L2 cache.
_LEFT_ROWS = tl.constexpr(64)  # The tensor cores want so many on their left, so fewer go right.


@dataclass(frozen=True, slots=True)
class BulkTile:
    rows: int
    outputs: int
    input_bytes: int
    stages: int
    warps: int = 4
    prefetch: int = 1024  # Bytes of each weight row to fetch while the kernel before still runs.
    persistent: bool = False  # One program on each multiprocessor takes tiles in turn.

    def describe(self, x: Tensor, weight: Tensor, parts: int = 1) -> list[TensorDescriptor]:
        """A tile takes equally from each of the weight's `parts`, which lie one above another."""
        inputs = self.input_bytes // x.itemsize
        block = [self.outputs // parts, inputs]
        if parts > 1:
            weight, block = weight.unflatten(0, (parts, -1)), [parts, *block]
        # A tile that crosses the edge of x is slow, so it reads on into any spare memory.
        held = (x.untyped_storage().nbytes() // x.itemsize - x.storage_offset()) // x.stride(0)
        rows = max(min(len(x) + -len(x) % self.rows, held), len(x))
        return [
            TensorDescriptor(x, [rows, x.shape[1]], list(x.stride()), [self.rows, inputs]),
            TensorDescriptor.from_tensor(weight, block),
        ]

    def grid(self, x: Tensor, weight: Tensor) -> tuple[int]:
        tiles = triton.cdiv(len(x), self.rows) * triton.cdiv(len(weight), self.outputs)
        return (min(tiles, launch.multiprocessors(x.device)) if self.persistent else tiles,)


def bulk_linear(
    x: Rows, weight: Rows, bias: Tensor | None, out: Rows, tile: BulkTile, gate: bool, add: bool
) -> None:
    """If `out` has scales, it is FP8."""
    parts, (rows, outputs) = 2 if gate else 1, out.values.shape
    width, exponents = tile.outputs // parts, None
    if out.scales is not None:
        exponents = out.scales.new_empty(rows, triton.cdiv(outputs, width), dtype=torch.uint8)
    _bulk_kernel[tile.grid(x.values, weight.values)](
        *tile.describe(x.values, weight.values, parts), x.scales, weight.values, weight.scales,
        bias, TensorDescriptor.from_tensor(out.values, [tile.rows, width]),
        exponents, rows, outputs, x.values.shape[1], gate, add, tile.prefetch, tile.persistent,
        num_warps=tile.warps, num_stages=tile.stages, **launch.overlap_options(x.values.device),
    )  # fmt: skip
    if exponents is not None:
        align_scales(out, exponents, width)


@triton.jit(do_not_specialize=["rows"])
def _bulk_kernel(
    x_tiles, weight_tiles, x_scales_ptr, weight_ptr, weight_scales_ptr, bias_ptr, out_tiles,
    exponents_ptr, rows, outputs, inputs, GATE: tl.constexpr, ADD: tl.constexpr,
    PREFETCH: tl.constexpr, PERSISTENT: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    BLOCK_M: tl.constexpr = out_tiles.block_shape[0]
    WIDTH: tl.constexpr = out_tiles.block_shape[1]
    BLOCK_N: tl.constexpr = 2 * WIDTH if GATE else WIDTH
    # Shortcuts that only a product of float16 would notice. Triton's interpreter has neither.
    ROUGH: tl.constexpr = OVERLAP and x_tiles.dtype != tl.float16
    first = tl.program_id(0)
    if OVERLAP and PREFETCH:
        first_row, first_output = tile_corner(first, rows, outputs, BLOCK_M, WIDTH)
        if first_row == 0:
            n = stacked_weight_rows(first_output, outputs, WIDTH, BLOCK_N)
            prefetch_rows(weight_ptr, n, inputs, PREFETCH)
    await_previous(OVERLAP)
    tiles = tl.cdiv(rows, BLOCK_M) * tl.cdiv(outputs, WIDTH)
    turns = tl.cdiv(tiles - first, tl.num_programs(0)) if PERSISTENT else 1  # No loop is left.
    for turn in tl.range(turns, flatten=PERSISTENT):
        tile = first + turn * tl.num_programs(0)
        first_row, first_output = tile_corner(tile, rows, outputs, BLOCK_M, WIDTH)
        total = bulk_product(
            x_tiles, weight_tiles, x_scales_ptr, weight_scales_ptr, bias_ptr,
            first_row, first_output, rows, outputs, inputs, WIDTH, BLOCK_N,
        )  # fmt: skip
        if GATE:
            total = gate_halves(total, ROUGH)
        if exponents_ptr is not None:
            m = first_row + tl.arange(0, BLOCK_M)
            cells = m * tl.cdiv(outputs, WIDTH) + first_output // WIDTH
            total = scale_tile(total, exponents_ptr + cells, m < rows)
        corner = [first_row, first_output]
        if ADD and ROUGH:  # The copy engine adds, which rounds twice.
            out_tiles.atomic_add(corner, total.to(out_tiles.dtype))
        else:
            if ADD:
                total += out_tiles.load(corner).to(tl.float32)
            out_tiles.store(corner, total.to(out_tiles.dtype))


@triton.jit
def tile_corner(tile, rows, outputs, BLOCK_M: tl.constexpr, WIDTH: tl.constexpr):
    in_a_band = _ROW_BLOCKS * tl.cdiv(outputs, WIDTH)
    above, place = tile // in_a_band * _ROW_BLOCKS, tile % in_a_band
    height = tl.minimum(tl.cdiv(rows, BLOCK_M) - above, _ROW_BLOCKS)
    return (above + place % height) * BLOCK_M, place // height * WIDTH


@triton.jit
def stacked_weight_rows(first_output, outputs, WIDTH: tl.constexpr, BLOCK_N: tl.constexpr):
    """Those of a tile: WIDTH from each of the weight's parts, as the copy engine brings them."""
    n = tl.arange(0, BLOCK_N)
    return tl.minimum(first_output + n % WIDTH, outputs - 1) + n // WIDTH * outputs


@triton.jit
def bulk_product(
    x_tiles, weight_tiles, x_scales_ptr, weight_scales_ptr, bias_ptr,
    first_row, first_output, rows, outputs, inputs, WIDTH: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """One tile in float32. Past WIDTH it has the same outputs of the weight's second part."""
    BLOCK_M: tl.constexpr = x_tiles.block_shape[0]
    BLOCK_K: tl.constexpr = x_tiles.block_shape[1]
    m = tl.minimum(first_row + tl.arange(0, BLOCK_M), rows - 1)
    n = stacked_weight_rows(first_output, outputs, WIDTH, BLOCK_N)
    # Scales come ahead of the loop where there are registers, so that the result need not wait.
    if x_scales_ptr is not None and BLOCK_N <= 128:
        x_scales, weight_scales = tl.load(x_scales_ptr + m), tl.load(weight_scales_ptr + n)
    total = empty_total(x_tiles, BLOCK_N)
    for step in range(tl.cdiv(inputs, BLOCK_K)):
        x = x_tiles.load([first_row, step * BLOCK_K])
        weight = load_weight_tile(weight_tiles, first_output, step * BLOCK_K, BLOCK_N)
        total = multiply_tiles(x, weight, total)
    result = by_row(total, BLOCK_M)
    if x_scales_ptr is not None:
        if BLOCK_N > 128:
            x_scales, weight_scales = tl.load(x_scales_ptr + m), tl.load(weight_scales_ptr + n)
        result = result * x_scales[:, None] * weight_scales[None, :]
    if bias_ptr is not None:
        result += tl.load(bias_ptr + n).to(tl.float32)[None, :]
    return result


@triton.jit
def load_weight_tile(weight_tiles, first_output, first_input, BLOCK_N: tl.constexpr):
    if len(weight_tiles.block_shape) == 3:
        parts = weight_tiles.load([0, first_output, first_input])
        weight = parts.reshape(BLOCK_N, parts.shape[2])
    else:
        weight = weight_tiles.load([first_output, first_input])
    return weight


@triton.jit
def empty_total(x_tiles, BLOCK_N: tl.constexpr):
    BLOCK_M: tl.constexpr = x_tiles.block_shape[0]
    SUM: tl.constexpr = tl.int32 if x_tiles.dtype == tl.int8 else tl.float32
    return tl.zeros((BLOCK_N, BLOCK_M) if BLOCK_M < _LEFT_ROWS else (BLOCK_M, BLOCK_N), SUM)


@triton.jit
def multiply_tiles(x, weight, total):
    if x.shape[0] < _LEFT_ROWS:
        total = tl.dot(weight, x.T, total, out_dtype=total.dtype)
    else:
        total = tl.dot(x, weight.T, total, out_dtype=total.dtype)
    return total


@triton.jit
def by_row(total, BLOCK_M: tl.constexpr):
    return (total.T if BLOCK_M < _LEFT_ROWS else total).to(tl.float32)


@triton.jit
def gate_halves(total, ROUGH: tl.constexpr):
    gate, up = tl.split(total.reshape(total.shape[0], 2, total.shape[1] // 2).permute(0, 2, 1))
    return gated(gate, up, ROUGH)
