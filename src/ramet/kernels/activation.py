"""The gated activation of an MLP, with quantisation after it."""

import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from ramet.kernels import launch
from ramet.kernels.launch import await_previous
from ramet.kernels.product import Product, load_product
from ramet.kernels.quantization import (
    Format,
    Rows,
    convert_plain,
    row_launch,
    store_row,
)


def swiglu(gate_and_up: Product, dtype: Format) -> Rows:
    """[rows, 2 * width] to [rows, width] as `dtype`."""
    if not launch.uses_triton(gate_and_up.values):
        return swiglu_plain(gate_and_up.finished(), dtype)
    like = gate_and_up.values[: len(gate_and_up.values) // gate_and_up.parts]
    width = like.shape[1] // 2
    out = Rows.empty(like, width, dtype)
    _swiglu_kernel[(len(like),)](
        *gate_and_up.arguments, out.values, out.scales,
        **row_launch(width, dtype), **launch.overlap_options(like.device),
    )  # fmt: skip
    return out


def swiglu_plain(gate_and_up: Tensor, dtype: Format) -> Rows:
    gate, up = gate_and_up.chunk(2, dim=1)
    return convert_plain(functional.silu(gate).mul_(up), dtype)


@triton.jit
def gated(gate, up, ROUGH: tl.constexpr = False):
    """ROUGH uses the card's own tanh, which is good to 11 bits and takes a third of the time."""
    if ROUGH:
        half = 0.5 * gate
        tanh = tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=r,r", [half], tl.float32, is_pure=True, pack=1
        )
        return (half + half * tanh) * up
    return gate * tl.sigmoid(gate) * up


@triton.jit
def _swiglu_kernel(
    product_ptr, row_scales_ptr, output_scales_ptr, PARTS: tl.constexpr, out_ptr, scales_ptr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROTATION: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    rows, row, columns = tl.num_programs(0), tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    await_previous(OVERLAP, BRIEF=True)
    gate = load_product(
        product_ptr, row_scales_ptr, output_scales_ptr, PARTS,
        rows, row, columns, columns < WIDTH, 2 * WIDTH,
    )  # fmt: skip
    up = load_product(
        product_ptr, row_scales_ptr, output_scales_ptr, PARTS,
        rows, row, WIDTH + columns, columns < WIDTH, 2 * WIDTH,
    )  # fmt: skip
    x = gated(gate, up).to(product_ptr.dtype.element_ty)
    store_row(x, row, out_ptr, scales_ptr, WIDTH, ROTATION)
