"""A layer's matrix products, with the norm before them and the activation or residual after.

Many rows go to cuBLAS. With few rows the launches cost more than the arithmetic, so one Triton
kernel does it all.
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
from ramet.kernels.norm import Norm, rms_norm


@dataclass(frozen=True, slots=True)
class Linear:
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None  # [outputs]


@dataclass(frozen=True, slots=True)
class Tile:
    rows: int
    outputs: int
    inputs: int
    lanes: int  # Warps that each sum their own slice of the inputs.
    stages: int
    warps: int = 4
    prefetch: int = 2048  # Bytes of each weight row to fetch while the kernel before still runs.


def normed_linear(x: Tensor, norm: Norm, linear: Linear) -> Tensor:
    if tile := _choose_tile(x, linear):
        return fused_linear(x, linear, tile, norm=norm)
    return functional.linear(rms_norm(x, norm), linear.weight, linear.bias)


def normed_swiglu(x: Tensor, norm: Norm, gate_and_up: Linear) -> Tensor:
    if tile := _choose_tile(x, gate_and_up):
        return fused_linear(x, gate_and_up, tile, norm=norm, gate=True)
    return swiglu(functional.linear(rms_norm(x, norm), gate_and_up.weight, gate_and_up.bias))


def add_linear(residual: Tensor, x: Tensor, linear: Linear) -> None:
    """Add the product to `residual` in place."""
    if tile := _choose_tile(x, linear):
        fused_linear(x, linear, tile, residual=residual)
        return
    residual.addmm_(x, linear.weight.T)
    if linear.bias is not None:
        residual += linear.bias


def _choose_tile(x: Tensor, linear: Linear) -> Tile | None:
    # The kernel divides by the norm after the product, which needs more range than float16 has.
    if not launch.is_hopper_or_later(x.device) or x.dtype != torch.bfloat16 or len(x) > 16:
        return None
    return Tile(rows=16, outputs=16, inputs=64, lanes=4, stages=4)


def fused_linear(
    x: Tensor,
    linear: Linear,
    tile: Tile,
    *,
    norm: Norm | None = None,
    gate: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    rows, inputs = x.shape
    outputs = len(linear.weight) // (2 if gate else 1)
    out = x.new_empty(rows, outputs) if residual is None else residual
    programs = triton.cdiv(rows, tile.rows) * triton.cdiv(len(linear.weight), tile.outputs)
    _linear_kernel[(programs,)](
        x, linear.weight, linear.bias, norm and norm.weight, out, rows, norm.epsilon if norm else 0.0,
        inputs, outputs, gate, residual is not None,
        tile.rows, tile.outputs, tile.inputs, tile.lanes, tile.stages, tile.prefetch,
        num_warps=tile.warps, **launch.overlap_options(x.device),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows"])
def _linear_kernel(
    x_ptr, weight_ptr, bias_ptr, norm_ptr, out_ptr, rows, epsilon,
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
        lines = tl.minimum(tl.arange(0, PREFETCH // 128) * 64, INPUTS - 1)
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l",
            [weight_rows[:, None] + lines[None, :]], tl.int32, is_pure=False, pack=1,
        )  # fmt: skip
    await_previous(OVERLAP)

    if LANES > 1:
        lane = tl.arange(0, LANES)[:, None, None] * BLOCK_K
        x_k = lane + tl.arange(0, BLOCK_K)[None, None, :]
        weight_k = lane + tl.arange(0, BLOCK_K)[None, :, None]
        x_rows, weight_rows = m[None, :, None], weight_rows[None, None, :]
        total = tl.zeros((LANES, BLOCK_M, BLOCK_N), tl.float32)
        squares = tl.zeros((LANES, BLOCK_M), tl.float32)
    else:
        x_k, weight_k = tl.arange(0, BLOCK_K)[None, :], tl.arange(0, BLOCK_K)[:, None]
        x_rows, weight_rows = m[:, None], weight_rows[None, :]
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        squares = tl.zeros((BLOCK_M,), tl.float32)
    EVEN: tl.constexpr = INPUTS % (LANES * BLOCK_K) == 0
    for k in tl.range(0, INPUTS, LANES * BLOCK_K, num_stages=STAGES):
        x_inside = EVEN | (k + x_k < INPUTS)
        x = tl.load(x_ptr + x_rows * INPUTS + k + x_k, (x_rows < rows) & x_inside, 0.0)
        weight = tl.load(weight_rows + k + weight_k, EVEN | (k + weight_k < INPUTS), 0.0)
        if norm_ptr is not None:
            wide = x.to(tl.float32)
            squares += tl.sum(wide * wide, -1)
            x *= tl.load(norm_ptr + k + x_k, x_inside, 0.0)
        total = tl.dot(x, weight, total, input_precision="ieee")
    if LANES > 1:
        total, squares = tl.sum(total, 0), tl.sum(squares, 0)

    if norm_ptr is not None:
        total *= tl.rsqrt(squares / INPUTS + epsilon)[:, None]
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
