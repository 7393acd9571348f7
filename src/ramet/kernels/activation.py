"""The gated activation of an MLP."""

import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from ramet.kernels import launch
from ramet.kernels.launch import await_previous

BLOCK = 1024


def swiglu(gate_and_up: Tensor) -> Tensor:
    """[rows, 2 * width], contiguous, to [rows, width]."""
    if not launch.uses_triton(gate_and_up):
        return swiglu_plain(gate_and_up)
    rows, width = gate_and_up.shape[0], gate_and_up.shape[1] // 2
    out = gate_and_up.new_empty(rows, width)
    _swiglu_kernel[(rows * triton.cdiv(width, BLOCK),)](
        gate_and_up, out, width, BLOCK, **launch.overlap_options(out.device)
    )
    return out


def swiglu_plain(gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, dim=1)
    return functional.silu(gate).mul_(up)


@triton.jit
def gated(gate, up):
    return gate * tl.sigmoid(gate) * up


@triton.jit
def _swiglu_kernel(x_ptr, out_ptr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    blocks = tl.cdiv(WIDTH, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    await_previous(OVERLAP, BRIEF=True)
    gate = tl.load(x_ptr + row * 2 * WIDTH + columns, inside).to(tl.float32)
    up = tl.load(x_ptr + (row * 2 + 1) * WIDTH + columns, inside).to(tl.float32)
    tl.store(out_ptr + row * WIDTH + columns, gated(gate, up), inside)
