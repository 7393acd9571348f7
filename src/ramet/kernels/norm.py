"""Root-mean-square normalisation."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from ramet.kernels import launch
from ramet.kernels.launch import await_previous


@dataclass(frozen=True, slots=True)
class Norm:
    weight: Tensor  # [width]
    epsilon: float


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    """`x` is [rows, width] and contiguous."""
    if not launch.uses_triton(x):
        return rms_norm_plain(x, norm)
    rows, width = x.shape
    out = torch.empty_like(x)
    block = triton.next_power_of_2(width)
    _rms_norm_kernel[(rows,)](
        x, norm.weight, out, norm.epsilon, width, block,
        num_warps=min(max(block // 512, 1), 8), **launch.overlap_options(x.device),
    )  # fmt: skip
    return out


def rms_norm_plain(x: Tensor, norm: Norm) -> Tensor:
    return functional.rms_norm(x, norm.weight.shape, norm.weight, norm.epsilon)


@triton.jit
def _rms_norm_kernel(
    x_ptr, weight_ptr, out_ptr, epsilon,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    cells = tl.program_id(0).to(tl.int64) * WIDTH + columns
    weight = tl.load(weight_ptr + columns, inside).to(tl.float32)
    await_previous(OVERLAP, BRIEF=True)
    x = tl.load(x_ptr + cells, inside, 0.0).to(tl.float32)
    tl.store(out_ptr + cells, x * tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon) * weight, inside)
