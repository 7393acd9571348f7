"""A layer's matrix products, with the activation or the residual that follows them.

Triton kernels take those that they measure faster than cuBLAS: with few rows, where they fetch
their weights while the kernel before still runs, and where they save a pass over memory.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from ramet.kernels import launch
from ramet.kernels.activation import gated, swiglu
from ramet.kernels.bulk_linear import BulkTile, bulk_linear
from ramet.kernels.cpu_linear import Packable, multiply, multiply_packable
from ramet.kernels.launch import await_previous, prefetch_rows
from ramet.kernels.linear_tiles import LARGE, Tile, choose_resident_tile, choose_tile
from ramet.kernels.product import Product
from ramet.kernels.quantization import FP8, SCALE_BLOCK, Format, Rows, convert, empty_rows
from ramet.kernels.resident_linear import resident_linear

_SCALE_BLOCK = tl.constexpr(SCALE_BLOCK)
# Up to here cuBLAS has faster FP8 tiles if it need not scale by row.
UNSCALED_ROWS = 512


@dataclass(frozen=True, slots=True)
class Linear:
    weight: Rows  # [outputs, inputs]
    bias: Tensor | None  # [outputs]
    dtype: torch.dtype  # Of the result.
    input_format: Format | None = None  # Default: the weight's dtype.
    # A float32 1 on the GPU, if both sides are FP8. cuBLAS takes it in place of their scales.
    one: Tensor | None = None
    packable: Packable | None = None  # The weight again, as a CPU must read it.

    @property
    def takes(self) -> Format:
        return self.input_format or self.weight.values.dtype


def project(x: Rows, linear: Linear) -> Tensor:
    if tile := choose_tile(x, linear.weight, linear.dtype, gate=False):
        return fused_linear(x, linear, tile)
    return project_plain(x, linear)


def start_projection(x: Rows, linear: Linear) -> Product:
    """For a result that goes to another kernel."""
    weight = linear.weight
    if resident := choose_resident_tile(x, weight, linear.dtype, "plain"):
        return resident_linear(x, weight, linear.bias, linear.dtype, resident, gate=False)
    if tile := choose_tile(x, weight, linear.dtype, gate=False):
        return Product(fused_linear(x, linear, tile))
    return _start_in_library(x, linear)


def project_gated(x: Rows, gate_and_up: Linear, dtype: Format | None = None) -> Rows:
    """The result is in `dtype`, or else in the format of `x`."""
    dtype, weight, bias = dtype or gate_and_up.takes, gate_and_up.weight, gate_and_up.bias
    if resident := choose_resident_tile(x, weight, gate_and_up.dtype, "gate"):
        result = resident_linear(x, weight, bias, gate_and_up.dtype, resident, gate=True)
        return convert(result.values, dtype)
    tile, width = choose_tile(x, weight, gate_and_up.dtype, gate=True), len(weight.values) // 2
    # On Blackwell a tile that writes FP8 would take 288 KiB of shared memory.
    if tile is LARGE and dtype == FP8 and launch.generation(x.values.device) < 10:
        out = Rows.empty(x.values, width, FP8)
        bulk_linear(x, weight, bias, out, LARGE, gate=True, add=False)
        return out
    if tile:
        return convert(fused_linear(x, gate_and_up, tile, gate=True), dtype)
    return swiglu(_start_in_library(x, gate_and_up), dtype)


def add_projection(residual: Tensor, x: Rows, linear: Linear) -> Product | None:
    """Add the product to `residual` in place or, where that would be slower, return it."""
    weight = linear.weight
    if resident := choose_resident_tile(x, weight, linear.dtype, "add"):
        return resident_linear(x, weight, linear.bias, linear.dtype, resident, gate=False)
    if tile := choose_tile(x, weight, linear.dtype, gate=False):
        fused_linear(x, linear, tile, residual=residual)
    elif residual.is_cuda and weight.scales is None and linear.bias is None:
        residual.addmm_(x.values, weight.values.T)
    else:
        return _start_in_library(x, linear)
    return None


def _start_in_library(x: Rows, linear: Linear) -> Product:
    one, weight = linear.one, linear.weight
    if one is None or linear.bias is not None or len(x.values) > UNSCALED_ROWS:
        return Product(project_plain(x, linear))
    unscaled = torch._scaled_mm(
        x.values, weight.values.T, one, one, out_dtype=linear.dtype, use_fast_accum=True
    )
    return Product(unscaled, 1, x.scales, weight.scales)


def project_plain(x: Rows, linear: Linear) -> Tensor:
    weight = linear.weight
    if linear.packable:
        return multiply_packable(x.values, linear.packable, linear.bias)
    if weight.scales is None:
        return multiply(x.values, weight.values, linear.bias)
    if x.scales is None or weight.blockwise:
        bias = None if linear.bias is None else linear.bias.float()
        return multiply(x.widened(), weight.widened(), bias).to(linear.dtype)
    if x.values.is_cuda:
        return torch._scaled_mm(
            x.values, weight.values.T, x.scales[:, None], weight.scales[None, :], linear.bias,
            out_dtype=linear.dtype, use_fast_accum=True,
        )  # fmt: skip
    product = multiply(x.values.float(), weight.values.float())
    product.mul_(x.scales[:, None]).mul_(weight.scales)
    return (product if linear.bias is None else product.add_(linear.bias)).to(linear.dtype)


def fused_linear(
    x: Rows,
    linear: Linear,
    tile: Tile | BulkTile,
    *,
    gate: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    (rows, inputs), weight = x.values.shape, linear.weight
    outputs = len(weight.values) // (2 if gate else 1)
    out = empty_rows(x.values, outputs, linear.dtype) if residual is None else residual
    if isinstance(tile, BulkTile):
        bulk_linear(x, weight, linear.bias, Rows(out), tile, gate, add=residual is not None)
        return out
    programs = triton.cdiv(rows, tile.rows) * triton.cdiv(len(weight.values), tile.outputs)
    _linear_kernel[(programs,)](
        x.values, x.scales, weight.values, weight.scales, linear.bias, out, rows,
        inputs, outputs, len(weight.values) * weight.blockwise, gate, residual is not None,
        tile.rows, tile.outputs, tile.inputs, tile.lanes, tile.stages, tile.prefetch,
        num_warps=tile.warps, **launch.overlap_options(out.device),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows"])
def _linear_kernel(
    x_ptr, x_scales_ptr, weight_ptr, weight_scales_ptr, bias_ptr, out_ptr, rows,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, SCALED_ROWS: tl.constexpr,
    GATE: tl.constexpr, ADD: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, LANES: tl.constexpr,
    STAGES: tl.constexpr, PREFETCH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    row_blocks = tl.cdiv(rows, BLOCK_M)
    m = (tl.program_id(0) % row_blocks).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    WIDTH: tl.constexpr = BLOCK_N // 2 if GATE else BLOCK_N
    first = tl.program_id(0) // row_blocks * WIDTH
    n = tile_weight_rows(first, OUTPUTS, GATE, BLOCK_N)
    if OVERLAP and PREFETCH:
        prefetch_rows(weight_ptr, n, INPUTS, PREFETCH)
    await_previous(OVERLAP)

    total = tile_product(
        x_ptr, x_scales_ptr, weight_ptr, weight_scales_ptr, bias_ptr, m, m < rows, n,
        INPUTS, SCALED_ROWS, GATE, BLOCK_K, LANES, STAGES,
    )  # fmt: skip
    columns = first + tl.arange(0, WIDTH)
    cells = out_ptr + m[:, None] * OUTPUTS + columns[None, :]
    inside = (m < rows)[:, None] & (columns < OUTPUTS)[None, :]
    if ADD:
        total += tl.load(cells, inside).to(tl.float32)
    tl.store(cells, total, inside)


@triton.jit
def tile_weight_rows(first, OUTPUTS: tl.constexpr, GATE: tl.constexpr, BLOCK_N: tl.constexpr):
    """The rows of a weight that give the outputs from `first` on."""
    n = tl.arange(0, BLOCK_N)
    if GATE:  # Each gate row beside its up row.
        n = tl.minimum(first + n // 2, OUTPUTS - 1) + n % 2 * OUTPUTS
    else:
        n = tl.minimum(first + n, OUTPUTS - 1)
    return n


@triton.jit
def tile_product(
    x_ptr, x_scales_ptr, weight_ptr, weight_scales_ptr, bias_ptr, m, is_real, n,
    INPUTS: tl.constexpr, SCALED_ROWS: tl.constexpr, GATE: tl.constexpr,
    BLOCK_K: tl.constexpr, LANES: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Rows `m` of x times rows `n` of the weight. SCALED_ROWS: all of its rows, if blockwise."""
    BLOCK_M: tl.constexpr = m.shape[0]
    BLOCK_N: tl.constexpr = n.shape[0]
    tl.static_assert(SCALED_ROWS == 0 or BLOCK_K <= _SCALE_BLOCK)
    SUM: tl.constexpr = tl.int32 if x_ptr.dtype.element_ty == tl.int8 else tl.float32
    if LANES > 1:
        lane = tl.arange(0, LANES)[:, None, None] * BLOCK_K
        x_k = lane + tl.arange(0, BLOCK_K)[None, None, :]
        weight_k = lane + tl.arange(0, BLOCK_K)[None, :, None]
        x_rows, is_row, columns = m[None, :, None], is_real[None, :, None], n[None, None, :]
        total = tl.zeros((LANES, BLOCK_M, BLOCK_N), tl.float32 if SCALED_ROWS else SUM)
    else:
        lane, x_k, weight_k = 0, tl.arange(0, BLOCK_K)[None, :], tl.arange(0, BLOCK_K)[:, None]
        x_rows, is_row, columns = m[:, None], is_real[:, None], n[None, :]
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32 if SCALED_ROWS else SUM)
    # Ahead of the loop, so that the result need not wait for them.
    if x_scales_ptr is not None:
        x_scales = tl.load(x_scales_ptr + m, is_real, 0.0)
    if weight_scales_ptr is not None and not SCALED_ROWS:
        weight_scales = tl.load(weight_scales_ptr + n)
    weight_rows = weight_ptr + columns.to(tl.int64) * INPUTS
    EVEN: tl.constexpr = INPUTS % (LANES * BLOCK_K) == 0
    for k in tl.range(0, INPUTS, LANES * BLOCK_K, num_stages=STAGES):
        x_inside = EVEN | (k + x_k < INPUTS)
        x = tl.load(x_ptr + x_rows * INPUTS + k + x_k, is_row & x_inside, 0.0)
        weight = tl.load(weight_rows + k + weight_k, EVEN | (k + weight_k < INPUTS), 0.0)
        if x_scales_ptr is None:
            weight = weight.to(x.dtype)
        if SCALED_ROWS:
            block = tl.minimum(k + lane, INPUTS - 1) // _SCALE_BLOCK
            scales = tl.load(weight_scales_ptr + block * SCALED_ROWS + columns)
            total += tl.dot(x, weight, input_precision="ieee", out_dtype=SUM) * scales
        else:
            total = tl.dot(x, weight, total, input_precision="ieee", out_dtype=SUM)
    if LANES > 1:
        total = tl.sum(total, 0)

    if x_scales_ptr is not None:
        total = total.to(tl.float32) * x_scales[:, None]
    if weight_scales_ptr is not None and not SCALED_ROWS:
        total *= weight_scales[None, :]
    if bias_ptr is not None:
        total += tl.load(bias_ptr + n).to(tl.float32)[None, :]
    if GATE:
        gate, up = tl.split(tl.reshape(total, (BLOCK_M, BLOCK_N // 2, 2)))
        total = gated(gate, up)
    return total
