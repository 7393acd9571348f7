"""FP8 straight from a product's tiles, although none of them sees the largest value of a row.

Each tile rounds a row's scale up to a coarse grid of powers of two, so the tiles mostly agree. A
light pass then moves those that chose less to the row's largest, which changes only exponents.
"""

import triton
import triton.language as tl
from torch import Tensor

from ramet.kernels import launch
from ramet.kernels.launch import await_previous
from ramet.kernels.quantization import Rows, fp8_scale, row_grid

# In bits. FP8 keeps full precision over 14, so 8 or more are left below a row's largest value.
_GRID = tl.constexpr(6)


def align_scales(out: Rows, exponents: Tensor, tile_width: int) -> None:
    """From `exponents`, [rows, tiles] uint8, to one scale for each row of `out`."""
    (rows, width), tiles = out.values.shape, exponents.shape[1]
    _align_kernel[row_grid(rows)](
        out.values, exponents, out.scales, rows, width, tile_width, triton.next_power_of_2(tiles),
        num_warps=1, **launch.overlap_options(exponents.device),
    )  # fmt: skip


@triton.jit
def scale_tile(values, exponent_ptrs, is_real):
    """Bring each row of a tile within FP8's range, and store its scale's float32 exponent."""
    least = fp8_scale(tl.max(tl.abs(values), 1)).to(tl.int32, bitcast=True) >> 23
    exponents = tl.minimum((least & 255) // _GRID * _GRID + _GRID, 252)
    tl.store(exponent_ptrs, exponents.to(tl.uint8), is_real)
    return values * _with_exponent(254 - exponents)[:, None]


@triton.jit
def _with_exponent(biased):
    return (biased << 23).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["rows"])
def _align_kernel(
    values_ptr, exponents_ptr, scales_ptr, rows,
    WIDTH: tl.constexpr, TILE: tl.constexpr, BLOCK_T: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    TILES: tl.constexpr = (WIDTH + TILE - 1) // TILE
    await_previous(OVERLAP, BRIEF=True)
    for turn in range(tl.program_id(0), rows, tl.num_programs(0)):
        row = tl.cast(rows - 1 - turn, tl.int64)
        of_row = exponents_ptr + row * TILES
        exponents = tl.load(of_row + tl.minimum(tl.arange(0, BLOCK_T), TILES - 1)).to(tl.int32)
        largest = tl.max(exponents)
        tl.store(scales_ptr + row, _with_exponent(largest))
        for first in range(0, TILES * (tl.min(exponents) < largest), 8):
            tiles = first + tl.arange(0, 8)[:, None]
            shifts = tl.load(of_row + tl.minimum(tiles, TILES - 1)).to(tl.int32) - largest
            columns = tiles * TILE + tl.arange(0, TILE)[None, :]
            cells, moves = values_ptr + row * WIDTH + columns, (shifts < 0) & (columns < WIDTH)
            factors = _with_exponent(tl.maximum(127 + shifts, 0))
            moved = tl.load(cells, moves, 0.0).to(tl.float32) * factors
            tl.store(cells, moved.to(values_ptr.dtype.element_ty), moves)
