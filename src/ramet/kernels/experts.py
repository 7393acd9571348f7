"""A mixture of gated MLPs: two grouped products, and each token's weighted sum.

A program multiplies some of one expert's pairs, so an expert without any is never read. Results
lie by pair and are summed in a fixed order, which makes them repeatable.
"""

from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from ramet.kernels import launch
from ramet.kernels.activation import swiglu_plain
from ramet.kernels.launch import await_previous
from ramet.kernels.linear import Linear, project_plain, tile_product, tile_weight_rows
from ramet.kernels.linear_tiles import Tile
from ramet.kernels.quantization import Rows, convert, convert_plain
from ramet.kernels.routing import Groups, Routing, group, real_tokens


@dataclass(frozen=True, slots=True)
class Experts:
    """Each matrix has those of the experts `held`, one above the other."""

    gate_and_up: Linear  # [held * 2 * width, hidden]
    down: Linear  # [held * hidden, width]
    held: range
    total: int


def mix(x: Tensor, routing: Routing, experts: Experts, count: Tensor | None = None) -> Tensor:
    """[tokens, hidden]: the held experts' part of the result. Rows from `count` on are padding."""
    if not launch.uses_triton(x):
        return mix_plain(x, routing, experts)
    groups, choices = group(routing, experts.held, count), routing.experts.shape[1]
    inner = grouped_product(x, experts, groups, len(x) * choices, gate=True)
    results = grouped_product(inner, experts, groups, len(inner), gate=False)
    out, block = torch.empty_like(x), 1024
    _sum_kernel[(len(x), triton.cdiv(x.shape[1], block))](
        results, routing.experts, routing.shares, count, out, len(x),
        experts.held.start, experts.held.stop, x.shape[1], choices, block,
        **launch.overlap_options(x.device),
    )  # fmt: skip
    return out


def mix_plain(x: Tensor, routing: Routing, experts: Experts) -> Tensor:
    def of_expert(linear: Linear, expert: int) -> Linear:
        rows, place = len(linear.weight.values) // len(experts.held), experts.held.index(expert)
        return replace(linear, weight=linear.weight.part(slice(place * rows, (place + 1) * rows)))

    inputs = convert_plain(x, experts.gate_and_up.takes)
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in sorted(set(routing.experts.flatten().tolist()).intersection(experts.held)):
        tokens, ranks = (routing.experts == expert).nonzero(as_tuple=True)
        gate_and_up = project_plain(inputs.part(tokens), of_expert(experts.gate_and_up, expert))
        inner = swiglu_plain(gate_and_up, experts.down.takes)
        result = project_plain(inner, of_expert(experts.down, expert))
        out.index_add_(0, tokens, result * routing.shares[tokens, ranks, None])
    return out.to(x.dtype)


def choose_tile(x: Rows, weight: Rows, pairs_per_expert: float) -> Tile:
    """As few rows as hold a usual group, since each further tile reads its weights again."""
    itemsize = x.values.itemsize
    rows = 16 if pairs_per_expert <= 8 else 64 if pairs_per_expert <= 48 else 128
    if itemsize > 2 or not launch.has_large_tiles(x.values.device):
        return Tile(min(rows, 64), 64, 128 // itemsize, lanes=1, stages=3)
    if rows == 16:
        return Tile(16, 64, 128, lanes=1, stages=4)
    if rows == 128 and weight.scales is None:
        return Tile(128, 256, 64, lanes=1, stages=4, warps=8)
    return Tile(
        rows, 128, 128 // itemsize, lanes=1, stages=4 if rows == 64 else 3, warps=rows // 16
    )


def grouped_product(
    x: Tensor, experts: Experts, groups: Groups, pairs: int, *, gate: bool
) -> Tensor:
    """[pairs, outputs]. With `gate`, x has a row for each token, and otherwise for each pair."""
    linear, (held, tokens) = experts.gate_and_up if gate else experts.down, groups.pairs.shape
    rows, weight = convert(x, linear.takes), linear.weight
    tile = choose_tile(rows, weight, pairs / experts.total)
    weight_rows = len(weight.values) // held
    out = x.new_empty(pairs, weight_rows // (1 + gate))
    # Each group can end in a tile that is not full.
    most_tiles = min(pairs, pairs // tile.rows + held, held * triton.cdiv(tokens, tile.rows))
    _grouped_kernel[(most_tiles * triton.cdiv(weight_rows, tile.outputs),)](
        rows.values, rows.scales, weight.values, weight.scales, groups.sizes, groups.pairs, out,
        tokens, held, pairs // len(x), x.shape[1], out.shape[1], weight.blockwise, gate,
        triton.next_power_of_2(held), tile.rows, tile.outputs, tile.inputs, tile.lanes, tile.stages,
        num_warps=tile.warps, **launch.overlap_options(x.device),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens"])
def _grouped_kernel(
    x_ptr, x_scales_ptr, weight_ptr, weight_scales_ptr, sizes_ptr, pairs_ptr, out_ptr, tokens,
    HELD: tl.constexpr, PAIRS_PER_ROW: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    BLOCKWISE: tl.constexpr, GATE: tl.constexpr, BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, LANES: tl.constexpr,
    STAGES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    WIDTH: tl.constexpr = BLOCK_N // 2 if GATE else BLOCK_N
    WEIGHT_ROWS: tl.constexpr = 2 * OUTPUTS if GATE else OUTPUTS
    ACROSS: tl.constexpr = (OUTPUTS + WIDTH - 1) // WIDTH
    tile, first = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS * WIDTH
    experts = tl.arange(0, BLOCK_E)
    await_previous(OVERLAP)

    tiles = tl.cdiv(tl.load(sizes_ptr + experts, experts < HELD, 0), BLOCK_M)
    is_before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_before.to(tl.int32))
    if expert >= HELD:
        return
    places = (tile - tl.sum(tl.where(is_before, tiles, 0))) * BLOCK_M + tl.arange(0, BLOCK_M)
    is_real = places < tl.load(sizes_ptr + expert)
    pairs = tl.load(pairs_ptr + expert * tokens + places, is_real, 0)
    total = tile_product(
        x_ptr, x_scales_ptr, weight_ptr, weight_scales_ptr, None,
        (pairs // PAIRS_PER_ROW).to(tl.int64), is_real,
        expert * WEIGHT_ROWS + tile_weight_rows(first, OUTPUTS, GATE, BLOCK_N),
        INPUTS, HELD * WEIGHT_ROWS if BLOCKWISE else 0, GATE, BLOCK_K, LANES, STAGES,
    )  # fmt: skip
    columns = first + tl.arange(0, WIDTH)[None, :]
    cells = out_ptr + pairs.to(tl.int64)[:, None] * OUTPUTS + columns
    tl.store(cells, total, is_real[:, None] & (columns < OUTPUTS))


@triton.jit(do_not_specialize=["tokens", "first", "end"])
def _sum_kernel(
    results_ptr, chosen_ptr, shares_ptr, count_ptr, out_ptr, tokens, first, end,
    WIDTH: tl.constexpr, CHOICES: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_real = token < real_tokens(count_ptr, tokens)
    await_previous(OVERLAP, BRIEF=True)
    total = tl.zeros((BLOCK,), tl.float32)
    for rank in tl.static_range(CHOICES):
        pair = token * CHOICES + rank
        expert, share = tl.load(chosen_ptr + pair), tl.load(shares_ptr + pair)
        computed = is_real & (expert >= first) & (expert < end)
        result = tl.load(results_ptr + pair * WIDTH + columns, computed & (columns < WIDTH), 0.0)
        total += result.to(tl.float32) * tl.where(computed, share, 0.0)
    tl.store(out_ptr + token * WIDTH + columns, total, columns < WIDTH)
