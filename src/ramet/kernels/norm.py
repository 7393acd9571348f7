"""Root-mean-square normalisation, with the residual sum before it and quantisation after."""

from dataclasses import dataclass
from functools import cached_property

import torch
import triton
import triton.language as tl
from torch import Tensor

from ramet.kernels import launch
from ramet.kernels.launch import await_previous
from ramet.kernels.product import Product, load_product
from ramet.kernels.quantization import (
    Format,
    Rows,
    convert_plain,
    row_grid,
    row_launch,
    store_row,
)


@dataclass(frozen=True)
class Norm:
    weight: Tensor  # [width]
    epsilon: float

    @cached_property
    def epsilon_plain(self) -> Tensor:
        return torch.tensor(self.epsilon, dtype=torch.float32, device="cpu")


def add_and_norm(x: Tensor, addend: Product | None, norm: Norm, dtype: Format) -> Rows:
    """Add to `x`, [rows, width] and contiguous, in place. Returns the sum, normed, as `dtype`."""
    if not launch.uses_triton(x):
        return add_and_norm_plain(x, addend, norm, dtype)
    out = Rows.empty(x, x.shape[1], dtype)
    added = addend.arguments if addend else (None, None, None, 0)
    values_a_warp = 256 if addend and addend.parts > 1 else 512  # Parts come only with few rows.
    _norm_kernel[row_grid(len(x))](
        *added, x, norm.weight, out.values, out.scales, norm.epsilon, len(x),
        **row_launch(x.shape[1], dtype, values_a_warp), **launch.overlap_options(x.device),
    )  # fmt: skip
    return out


def add_and_norm_plain(x: Tensor, addend: Product | None, norm: Norm, dtype: Format) -> Rows:
    if addend is not None:
        x += addend.finished()
    return convert_plain(rms_norm_plain(x, norm), dtype)


def rms_norm_plain(x: Tensor, norm: Norm) -> Tensor:
    """PyTorch's own takes a CPU more passes, and twice the calls."""
    width = x.shape[-1]
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    scale = torch.addcmul(norm.epsilon_plain, length, length, value=1 / width).rsqrt_()
    return (x * scale).mul_(norm.weight).to(x.dtype)


@triton.jit(do_not_specialize=["rows"])
def _norm_kernel(
    product_ptr, row_scales_ptr, output_scales_ptr, PARTS: tl.constexpr,
    x_ptr, weight_ptr, out_ptr, scales_ptr, epsilon, rows,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROTATION: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    weight = tl.load(weight_ptr + columns, inside, 0.0)
    await_previous(OVERLAP, BRIEF=True)
    for turn in range(tl.program_id(0), rows, tl.num_programs(0)):
        row = tl.cast(rows - 1 - turn, tl.int64)
        cells = x_ptr + row * WIDTH + columns
        x = tl.load(cells, inside, 0.0)
        if product_ptr is not None:
            addend = load_product(
                product_ptr, row_scales_ptr, output_scales_ptr, PARTS,
                rows, row, columns, inside, WIDTH,
            )  # fmt: skip
            x = (x + addend).to(x.dtype)
            tl.store(cells, x, inside)
        x = x.to(tl.float32)
        x *= tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon) * weight.to(tl.float32)
        store_row(x.to(weight.dtype), row, out_ptr, scales_ptr, WIDTH, ROTATION)
