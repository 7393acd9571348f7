"""A layer's matrix products, with the activation or the residual that follows them.

cuBLAS does most. A Triton kernel takes those that it measures faster: with few rows, where it
fetches its weights while the kernel before it still runs, and where it saves a pass over memory.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from ramet.kernels import launch
from ramet.kernels.activation import gated, swiglu
from ramet.kernels.launch import await_previous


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


def project(x: Tensor, linear: Linear) -> Tensor:
    if tile := _choose_tile(x, linear, gate=False):
        return fused_linear(x, linear, tile)
    return functional.linear(x, linear.weight, linear.bias)


def project_gated(x: Tensor, gate_and_up: Linear) -> Tensor:
    if tile := _choose_tile(x, gate_and_up, gate=True):
        return fused_linear(x, gate_and_up, tile, gate=True)
    return swiglu(functional.linear(x, gate_and_up.weight, gate_and_up.bias))


def add_projection(residual: Tensor, x: Tensor, linear: Linear) -> None:
    """Add the product to `residual` in place."""
    if tile := _choose_tile(x, linear, gate=False):
        fused_linear(x, linear, tile, residual=residual)
        return
    residual.addmm_(x, linear.weight.T)
    if linear.bias is not None:
        residual += linear.bias


def _choose_tile(x: Tensor, linear: Linear, *, gate: bool) -> Tile | None:
    if not launch.is_hopper_or_later(x.device) or x.dtype.itemsize != 2:
        return None
    rows, (outputs, inputs) = len(x), linear.weight.shape
    narrow, small = outputs <= 2048, inputs * outputs <= 2**23
    if rows > 64:
        saves_a_pass = gate and inputs <= 1024 and rows >= 1024
        return Tile(128, 128, 64, lanes=1, stages=3, warps=8, prefetch=0) if saves_a_pass else None
    if narrow and not gate:
        return Tile(16, 16, 128, lanes=4, stages=5, prefetch=8192) if rows <= 32 else None
    if rows > 16:
        wide = Tile(64, 32, 128, lanes=1, stages=5) if small else None
        return Tile(64, 64, 128, lanes=1, stages=4) if gate else wide
    if gate or small:
        return Tile(16, 64, 128, lanes=1, stages=4, prefetch=512)
    return Tile(16, 16, 64, lanes=4, stages=5) if inputs <= 4096 else None


def fused_linear(
    x: Tensor,
    linear: Linear,
    tile: Tile,
    *,
    gate: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    rows, inputs = x.shape
    outputs = len(linear.weight) // (2 if gate else 1)
    out = x.new_empty(rows, outputs) if residual is None else residual
    programs = triton.cdiv(rows, tile.rows) * triton.cdiv(len(linear.weight), tile.outputs)
    _linear_kernel[(programs,)](
        x, linear.weight, linear.bias, out, rows,
        inputs, outputs, gate, residual is not None,
        tile.rows, tile.outputs, tile.inputs, tile.lanes, tile.stages, tile.prefetch,
        num_warps=tile.warps, **launch.overlap_options(x.device),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows"])
def _linear_kernel(
    x_ptr, weight_ptr, bias_ptr, out_ptr, rows,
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
    else:
        x_k, weight_k = tl.arange(0, BLOCK_K)[None, :], tl.arange(0, BLOCK_K)[:, None]
        x_rows, weight_rows = m[:, None], weight_rows[None, :]
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    EVEN: tl.constexpr = INPUTS % (LANES * BLOCK_K) == 0
    for k in tl.range(0, INPUTS, LANES * BLOCK_K, num_stages=STAGES):
        x_inside = EVEN | (k + x_k < INPUTS)
        x = tl.load(x_ptr + x_rows * INPUTS + k + x_k, (x_rows < rows) & x_inside, 0.0)
        weight = tl.load(weight_rows + k + weight_k, EVEN | (k + weight_k < INPUTS), 0.0)
        total = tl.dot(x, weight, total, input_precision="ieee")
    if LANES > 1:
        total = tl.sum(total, 0)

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
