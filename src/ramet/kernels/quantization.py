"""Eight-bit values with one scale for each row. Weights and activations are rounded alike.

INT8 has no exponent, so one outlier channel would cost a whole row its precision. Both sides of a
product are therefore first rotated by a Hadamard matrix, in blocks. That spreads outliers out,
cancels in the product, and needs no calibration. Weights that were published in eight bits are kept
as they are: unrotated, and perhaps with a scale for each block of a row.
"""

import math
from dataclasses import dataclass
from typing import Final, Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from ramet.kernels import launch
from ramet.kernels.launch import await_previous

FP8 = torch.float8_e4m3fn
UNROTATED_INT8: Final = "unrotated int8"
Format = torch.dtype | Literal["unrotated int8"]
LARGEST: dict[Format, float] = {FP8: 448.0, torch.int8: 127.0, UNROTATED_INT8: 127.0}
SCALE_BLOCK = 128
ROTATION = 64
TILE_ROWS = 128
MAX_ROW_PROGRAMS = 4096
WIDTH_MULTIPLE = 16  # Of any row that is quantised.
TINY = 1e-12  # The least scale, for a row of zeros.
_FP8_LARGEST, _INT8_LARGEST, _TINY = map(tl.constexpr, (LARGEST[FP8], LARGEST[torch.int8], TINY))


def stored_as(dtype: Format) -> torch.dtype:
    return dtype if isinstance(dtype, torch.dtype) else torch.int8


def empty_rows(like: Tensor, width: int, dtype: torch.dtype, times: int = 1) -> Tensor:
    """[times * len(like), width], with spare memory after it up to the end of a product's tile."""
    rows = times * len(like)
    return like.new_empty(rows + -rows % TILE_ROWS, width, dtype=dtype)[:rows]


@dataclass(frozen=True, slots=True)
class Rows:
    """A matrix, in eight bits if it has scales."""

    values: Tensor  # [rows, width]
    # [rows] float32. Or, for weights, [rows, blocks of SCALE_BLOCK], stored block after block.
    scales: Tensor | None = None

    @property
    def blockwise(self) -> bool:
        return self.scales is not None and self.scales.ndim == 2

    def part(self, rows: slice | Tensor) -> "Rows":
        return Rows(self.values[rows], None if self.scales is None else self.scales[rows])

    def widened(self) -> Tensor:
        """In float32, with any rotation left in."""
        if self.scales is None:
            return self.values.float()
        if not self.blockwise:
            return self.values.float() * self.scales[:, None]
        scales = self.scales.repeat_interleave(SCALE_BLOCK, dim=1)
        return self.values.float() * scales[:, : self.values.shape[1]]

    @staticmethod
    def empty(like: Tensor, width: int, dtype: Format) -> "Rows":
        scales = like.new_empty(len(like), dtype=torch.float32) if dtype in LARGEST else None
        return Rows(empty_rows(like, width, stored_as(dtype)), scales)


def row_launch(width: int, dtype: Format, values_a_warp: int = 512) -> dict[str, int]:
    """Launch arguments for a kernel whose programs each end with `store_row`."""
    rotation = math.gcd(width, ROTATION) if dtype == torch.int8 else 0
    block = max(triton.next_power_of_2(width), 16 * rotation)
    warps = min(max(block // values_a_warp, 1), 16)
    # With more stages, the rotation's product would keep several rows in shared memory.
    return {
        "WIDTH": width, "BLOCK": block, "ROTATION": rotation, "num_warps": warps, "num_stages": 1
    }  # fmt: skip


def row_grid(rows: int) -> tuple[int]:
    """For a kernel whose programs take rows in turn, since starting one takes longer than a row.

    They begin with the last rows, which the kernel before has left in the L2 cache.
    """
    return (min(rows, MAX_ROW_PROGRAMS),)


def convert(x: Tensor, dtype: Format, out: Rows | None = None) -> Rows:
    """A contiguous [rows, width] as `dtype`: its own, or one of eight bits."""
    if dtype not in LARGEST:
        return Rows(x)
    out = out or Rows.empty(x, x.shape[1], dtype)
    if launch.uses_triton(x):
        _quantization_kernel[row_grid(len(x))](
            x, out.values, out.scales, len(x),
            **row_launch(x.shape[1], dtype), **launch.overlap_options(x.device)
        )  # fmt: skip
        return out
    plain = convert_plain(x, dtype)
    assert out.scales is not None and plain.scales is not None
    out.values.copy_(plain.values)
    out.scales.copy_(plain.scales)
    return out


def convert_plain(x: Tensor, dtype: Format) -> Rows:
    """Along the last axis."""
    if dtype not in LARGEST:
        return Rows(x)
    x = x.float()
    if dtype == torch.int8:
        size = math.gcd(x.shape[-1], ROTATION)
        x = (x.unflatten(-1, (-1, size)) @ _hadamard(size)).flatten(-2) / math.sqrt(size)
    scales = (x.abs().amax(-1) / LARGEST[dtype]).clamp_(min=TINY)
    x = x / scales[..., None]
    return Rows((x if dtype == FP8 else x.add_(0.5).floor_()).to(stored_as(dtype)), scales)


def _hadamard(size: int) -> Tensor:
    matrix = torch.ones(1, 1, dtype=torch.float32)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1, 1], [1, -1]]), matrix)
    return matrix


@triton.jit
def fp8_scale(peak):
    return tl.maximum(peak / _FP8_LARGEST, _TINY, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def store_row(x, row, out_ptr, scales_ptr, WIDTH: tl.constexpr, ROTATION: tl.constexpr):
    """Store a row of the model's dtype, with zeros past WIDTH; quantised if there are scales."""
    BLOCK: tl.constexpr = x.shape[0]
    columns = tl.arange(0, BLOCK)
    if ROTATION:
        index = tl.arange(0, ROTATION)
        parity = index[:, None] & index[None, :]
        for shift in tl.static_range(3):
            parity ^= parity >> (1 << shift)
        hadamard = (1 - 2 * (parity & 1)).to(tl.float32).to(x.dtype)
        # Off the tensor cores, a whole row of float32 would have to fit in shared memory.
        PRECISION: tl.constexpr = "tf32x3" if x.dtype == tl.float32 else "ieee"
        blocks = tl.dot(
            tl.reshape(x, (BLOCK // ROTATION, ROTATION)), hadamard, input_precision=PRECISION
        )
        x = tl.reshape(blocks, (BLOCK,)) * ROTATION**-0.5
    if scales_ptr is not None:
        x = x.to(tl.float32)
        # A maximum skips NaN, and an integer cannot hold it: the scale has to carry it on.
        peak = tl.max(tl.where(x == x, tl.abs(x), float("inf")))
        INTEGER: tl.constexpr = out_ptr.dtype.element_ty == tl.int8
        scale = tl.maximum(peak / _INT8_LARGEST, _TINY) if INTEGER else fp8_scale(peak)
        x = tl.floor(x / scale + 0.5) if INTEGER else x / scale
        tl.store(scales_ptr + row, scale)
    tl.store(out_ptr + row * WIDTH + columns, x.to(out_ptr.dtype.element_ty), columns < WIDTH)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["scales_ptr"])
def _quantization_kernel(
    x_ptr, out_ptr, scales_ptr, rows,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROTATION: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, BLOCK)
    await_previous(OVERLAP, BRIEF=True)
    for turn in range(tl.program_id(0), rows, tl.num_programs(0)):
        row = tl.cast(rows - 1 - turn, tl.int64)
        x = tl.load(x_ptr + row * WIDTH + columns, columns < WIDTH, 0.0)
        store_row(x, row, out_ptr, scales_ptr, WIDTH, ROTATION)
