"""A layer's matrix products, with the activation or the residual that follows them.

cuBLAS does most. A Triton kernel takes those that it measures faster: with few rows, where it
fetches its weights while the kernel before it still runs, and where it saves a pass over memory.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from ramet.kernels import launch
from ramet.kernels.activation import gated, swiglu
from ramet.kernels.launch import await_previous
from ramet.kernels.linear_tiles import Tile, choose_tile
from ramet.kernels.quantization import Rows, convert


@dataclass(frozen=True, slots=True)
class Linear:
    weight: Rows  # [outputs, inputs]. What it multiplies has the same dtype.
    bias: Tensor | None  # [outputs]
    dtype: torch.dtype  # Of the result.


def project(x: Rows, linear: Linear) -> Tensor:
    if tile := choose_tile(len(x.values), linear.weight, linear.dtype, gate=False):
        return fused_linear(x, linear, tile)
    return project_plain(x, linear)


def project_gated(x: Rows, gate_and_up: Linear) -> Rows:
    """The result has the dtype of `x`."""
    if tile := choose_tile(len(x.values), gate_and_up.weight, gate_and_up.dtype, gate=True):
        return convert(fused_linear(x, gate_and_up, tile, gate=True), x.values.dtype)
    return swiglu(project_plain(x, gate_and_up), x.values.dtype)


def add_projection(residual: Tensor, x: Rows, linear: Linear) -> Tensor | None:
    """Add the product to `residual` in place or, where that would cost a pass, return it."""
    if tile := choose_tile(len(x.values), linear.weight, linear.dtype, gate=False):
        fused_linear(x, linear, tile, residual=residual)
    elif x.scales is None and linear.bias is None:
        residual.addmm_(x.values, linear.weight.values.T)
    else:
        return project_plain(x, linear)
    return None


def project_plain(x: Rows, linear: Linear) -> Tensor:
    weight = linear.weight
    if x.scales is None or weight.scales is None:
        return functional.linear(x.values, weight.values, linear.bias)
    if x.values.is_cuda:
        return torch._scaled_mm(
            x.values, weight.values.T, x.scales[:, None], weight.scales[None, :], linear.bias,
            out_dtype=linear.dtype, use_fast_accum=True,
        )  # fmt: skip
    product = (
        (x.values.float() @ weight.values.float().T).mul_(x.scales[:, None]).mul_(weight.scales)
    )
    return (product if linear.bias is None else product.add_(linear.bias)).to(linear.dtype)


def fused_linear(
    x: Rows, linear: Linear, tile: Tile, *, gate: bool = False, residual: Tensor | None = None
) -> Tensor:
    (rows, inputs), weight = x.values.shape, linear.weight
    outputs = len(weight.values) // (2 if gate else 1)
    out = x.values.new_empty(rows, outputs, dtype=linear.dtype) if residual is None else residual
    programs = triton.cdiv(rows, tile.rows) * triton.cdiv(len(weight.values), tile.outputs)
    _linear_kernel[(programs,)](
        x.values, x.scales, weight.values, weight.scales, linear.bias, out, rows,
        inputs, outputs, gate, residual is not None,
        tile.rows, tile.outputs, tile.inputs, tile.lanes, tile.stages, tile.prefetch,
        num_warps=tile.warps, **launch.overlap_options(out.device),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows"])
def _linear_kernel(
    x_ptr, x_scales_ptr, weight_ptr, weight_scales_ptr, bias_ptr, out_ptr, rows,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, GATE: tl.constexpr, ADD: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, LANES: tl.constexpr,
    STAGES: tl.constexpr, PREFETCH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    row_blocks = tl.cdiv(rows, BLOCK_M)
    m = tl.program_id(0) % row_blocks * BLOCK_M + tl.arange(0, BLOCK_M)
    WIDTH: tl.constexpr = BLOCK_N // 2 if GATE else BLOCK_N
    first = tl.program_id(0) // row_blocks * WIDTH
    n = tl.arange(0, BLOCK_N)
    if GATE:  # Each gate row beside its up row.
        n = tl.minimum(first + n // 2, OUTPUTS - 1) + n % 2 * OUTPUTS
    else:
        n = tl.minimum(first + n, OUTPUTS - 1)
    weight_rows = weight_ptr + n.to(tl.int64) * INPUTS
    if OVERLAP and PREFETCH:
        LINE: tl.constexpr = 128 * 8 // weight_ptr.dtype.element_ty.primitive_bitwidth
        lines = tl.minimum(tl.arange(0, PREFETCH // 128) * LINE, INPUTS - 1)
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l",
            [weight_rows[:, None] + lines[None, :]], tl.int32, is_pure=False, pack=1,
        )  # fmt: skip
    await_previous(OVERLAP)

    SUM: tl.constexpr = tl.int32 if weight_ptr.dtype.element_ty == tl.int8 else tl.float32
    if LANES > 1:
        lane = tl.arange(0, LANES)[:, None, None] * BLOCK_K
        x_k = lane + tl.arange(0, BLOCK_K)[None, None, :]
        weight_k = lane + tl.arange(0, BLOCK_K)[None, :, None]
        x_rows, weight_rows = m[None, :, None], weight_rows[None, None, :]
        total = tl.zeros((LANES, BLOCK_M, BLOCK_N), SUM)
    else:
        x_k, weight_k = tl.arange(0, BLOCK_K)[None, :], tl.arange(0, BLOCK_K)[:, None]
        x_rows, weight_rows = m[:, None], weight_rows[None, :]
        total = tl.zeros((BLOCK_M, BLOCK_N), SUM)
    EVEN: tl.constexpr = INPUTS % (LANES * BLOCK_K) == 0
    for k in tl.range(0, INPUTS, LANES * BLOCK_K, num_stages=STAGES):
        x_inside = EVEN | (k + x_k < INPUTS)
        x = tl.load(x_ptr + x_rows * INPUTS + k + x_k, (x_rows < rows) & x_inside, 0.0)
        weight = tl.load(weight_rows + k + weight_k, EVEN | (k + weight_k < INPUTS), 0.0)
        total = tl.dot(x, weight, total, input_precision="ieee", out_dtype=SUM)
    if LANES > 1:
        total = tl.sum(total, 0)

    if x_scales_ptr is not None:
        x_scales = tl.load(x_scales_ptr + m, m < rows, 0.0)
        total = total.to(tl.float32) * x_scales[:, None] * tl.load(weight_scales_ptr + n)[None, :]
    if bias_ptr is not None:
        total += tl.load(bias_ptr + n).to(tl.float32)[None, :]
    if GATE:
        gate, up = tl.split(tl.reshape(total, (BLOCK_M, WIDTH, 2)))
        total = gated(gate, up)
    columns = first + tl.arange(0, WIDTH)
    cells = out_ptr + m[:, None] * OUTPUTS + columns[None, :]
    inside = (m < rows)[:, None] & (columns < OUTPUTS)[None, :]
    if ADD:
        total += tl.load(cells, inside).to(tl.float32)
    tl.store(cells, total, inside)
