"""What all kernels share: which form runs, and how a launch overlaps the one before it."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


def uses_triton(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


@cache
def generation(device: torch.device) -> int:
    """The major number of a card's compute capability: 9 is Hopper."""
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0


def has_large_tiles(device: torch.device) -> bool:
    """Whether a block may take 227 KiB, filled by a copy engine. Desktop Blackwell has 99."""
    return generation(device) in (9, 10)


def multiprocessors(device: torch.device) -> int:
    """Triton's interpreter, on a CPU, counts as a few."""
    return (
        torch.cuda.get_device_properties(device).multi_processor_count
        if device.type == "cuda"
        else 4
    )


def overlap_options(device: torch.device) -> dict[str, Any]:
    """Launch arguments for a kernel that calls `await_previous`."""
    overlap = generation(device) >= 9
    return {"OVERLAP": overlap, "launch_pdl": overlap}


@triton.jit
def await_previous(OVERLAP: tl.constexpr, BRIEF: tl.constexpr = False):
    """With OVERLAP a kernel starts while those before it still run, which hides its launch.

    Before this call it may only read weights and the step's inputs, and may write nothing. A BRIEF
    kernel lets the next one start at once, so that it can fetch its weights meanwhile.
    """
    if OVERLAP:
        if BRIEF:
            gdc_launch_dependents()
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def let_next_start(OVERLAP: tl.constexpr):
    """For a kernel that knows its inputs to be ready without `await_previous`."""
    if OVERLAP:
        gdc_launch_dependents()


@triton.jit
def prefetch_rows(matrix_ptr, rows, width, BYTES: tl.constexpr):
    """Ask for the start of some rows to be brought to the L2 cache."""
    LINE: tl.constexpr = 128 * 8 // matrix_ptr.dtype.element_ty.primitive_bitwidth
    lines = tl.minimum(tl.arange(0, BYTES // 128) * LINE, width - 1)
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l",
        [matrix_ptr + rows.to(tl.int64)[:, None] * width + lines[None, :]],
        tl.int32, is_pure=False, pack=1,
    )  # fmt: skip
