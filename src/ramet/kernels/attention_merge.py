"""Merges the parts of each query's attention, by the logarithms of their softmaxes' sums."""

import triton
import triton.language as tl
from torch import Tensor

from ramet.kernels import launch, work_list
from ramet.kernels.attention_plain import MASKED
from ramet.kernels.attention_work import AttentionWork
from ramet.kernels.launch import await_previous

_MERGE_FIELDS = tl.constexpr(work_list.MERGE_FIELDS)
_MASKED = tl.constexpr(MASKED)
MAX_WARPS = 4096


def merge_parts(work: AttentionWork, out: Tensor) -> None:
    """Write the rows of `out`, [queries, heads, head_dim], that have parts."""
    (count, heads, head_dim), lists = out.shape, work.work_list
    # Few queries have many parts each. Many would take longer to start programs than to merge.
    load = count * heads / launch.multiprocessors(out.device)
    parts_at_once, heads_at_once = (16, 1) if load <= 4 else (8, 1) if load <= 16 else (4, 8)
    warps = triton.cdiv(heads_at_once, 2)
    _merge_kernel[(min(count * triton.cdiv(heads, heads_at_once), MAX_WARPS // warps),)](
        out, work.part_values, work.part_weights, lists.sizes, lists.merges, lists.parts,
        heads, head_dim, parts_at_once, heads_at_once, triton.next_power_of_2(head_dim),
        num_warps=warps, **launch.overlap_options(out.device),
    )  # fmt: skip


@triton.jit
def _merge_kernel(
    out_ptr, part_values_ptr, part_weights_ptr, sizes_ptr, merges_ptr, parts_ptr,
    HEADS: tl.constexpr, DIM: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    TURNS: tl.constexpr = (HEADS + BLOCK_H - 1) // BLOCK_H
    dims = tl.arange(0, BLOCK_D)[None, :]
    for task in range(tl.program_id(0), tl.load(sizes_ptr + 2) * TURNS, tl.num_programs(0)):
        merge = merges_ptr + task // TURNS * _MERGE_FIELDS
        query, first, end = tl.load(merge), tl.load(merge + 1), tl.load(merge + 2)
        heads = tl.minimum(task % TURNS * BLOCK_H + tl.arange(0, BLOCK_H)[:, None], HEADS - 1)
        parts = _load_parts(parts_ptr, first, end, BLOCK_P)
        await_previous(OVERLAP, BRIEF=True)
        peak = tl.full((BLOCK_H, 1), _MASKED, tl.float32)
        mass, total = tl.zeros_like(peak), tl.zeros((BLOCK_H, BLOCK_D), tl.float32)
        # Tuples keep a block's parts in one thread, where a tensor's would be spread over them.
        for block in range(first, end, BLOCK_P):
            weights, values, new_peak = (), (), peak  # type: tuple, tuple, tl.tensor
            for index in tl.static_range(BLOCK_P):
                rows, is_real = parts[index] * HEADS + heads, block + index < end
                weights += (tl.load(part_weights_ptr + rows, is_real, -float("inf")),)
                cells = part_values_ptr + rows * DIM + dims
                values += (tl.load(cells, is_real & (dims < DIM), 0.0),)
                new_peak = tl.maximum(new_peak, weights[index])
            parts = _load_parts(parts_ptr, block + BLOCK_P, end, BLOCK_P)
            fade, peak = tl.exp2(peak - new_peak), new_peak
            mass, total = mass * fade, total * fade
            for index in tl.static_range(BLOCK_P):
                share = tl.exp2(weights[index] - peak)
                mass, total = mass + share, total + values[index].to(tl.float32) * share
        cells = out_ptr + (query.to(tl.int64) * HEADS + heads) * DIM + dims
        tl.store(cells, total * (1 / mass), dims < DIM)
    # The next kernel waits only for this one, so this one must wait even if it has no work.
    await_previous(OVERLAP, BRIEF=True)


@triton.jit
def _load_parts(parts_ptr, first, end, COUNT: tl.constexpr):
    parts = ()  # type: tuple
    for index in tl.static_range(COUNT):
        parts += (tl.load(parts_ptr + first + index, first + index < end, 0),)
    return parts
