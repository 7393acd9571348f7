"""Attention over a work list, on single-token slots. `attention_plain` has the PyTorch form."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from ramet.kernels import launch, work_list
from ramet.kernels.attention_merge import merge_parts
from ramet.kernels.attention_plain import MASKED, PlainAttention
from ramet.kernels.attention_work import AttentionRule, AttentionWork
from ramet.kernels.kv_cache import LayerCache
from ramet.kernels.launch import await_previous, let_next_start, prefetch_rows
from ramet.kernels.quantization import FP8, empty_rows, fp8_scale
from ramet.kernels.work_list import Cuts, Tiling

# From queries [queries, heads, head_dim], a layer's cache and its rule to values of that shape.
Attend = Callable[[Tensor, LayerCache, AttentionRule], Tensor]

_ITEM_FIELDS = tl.constexpr(work_list.ITEM_FIELDS)
_WHOLE = tl.constexpr(work_list.WHOLE)
_MASKED = tl.constexpr(MASKED)
_LIFT = tl.constexpr(8)  # In bits. Keeps a weight times its FP8 scale within float16's range.
NARROW_ROWS = 16  # The least that a tensor core takes.
MAX_PROGRAMS = 16384
USUAL_DECODES = 1024  # A larger step is mostly prefill.


@dataclass(frozen=True, slots=True)
class AttentionTile:
    rows: int  # Queries times the query heads of one KV head.
    keys: int
    stages: int
    warps: int = 4
    prefetch: int = 0  # Entries to ask for while the kernel before still runs.


def choose_tiles(
    queries: Tensor, group: int, head_dim: int, cache: torch.dtype
) -> list[AttentionTile]:
    """For wide items and for narrow ones. Ampere and Ada may have only 99 KiB for a block.

    A narrow item only streams keys, and one warp for each lets the most of them do so at once.
    """
    head_bytes = triton.next_power_of_2(head_dim) * queries.itemsize
    rows = max(32 if head_bytes > 256 else 64, triton.next_power_of_2(group))
    if head_bytes > 256 or queries.itemsize > 2:
        keys = 16 if head_bytes > 512 else 32
        return [AttentionTile(rows, keys, stages=2), AttentionTile(NARROW_ROWS, keys, stages=2)]
    stages = 5 if launch.has_large_tiles(queries.device) else 2
    if cache == FP8:
        # A deeper pipeline takes longer to fill, which pays only with several rounds of items.
        depth = 5 if len(queries) > 384 else 3
        narrow = AttentionTile(NARROW_ROWS, keys=32, stages=depth, warps=1, prefetch=32)
    else:
        narrow = AttentionTile(NARROW_ROWS, keys=32, stages=3, warps=1)
    return [AttentionTile(rows, keys=64, stages=stages), narrow]


def choose_tiling(like: Tensor, heads: int, kv_heads: int, head_dim: int) -> Tiling:
    """`like` has the queries' device and dtype."""
    if not launch.uses_triton(like):
        return Tiling(64, min_shared_length=32, max_shared_queries=2048)
    group = heads // kv_heads
    wide, narrow = choose_tiles(like, group, head_dim, like.dtype)
    items = triton.cdiv(2 * launch.multiprocessors(like.device), kv_heads)
    return Tiling(
        tile_queries=wide.rows // group,
        min_shared_length=wide.keys,
        max_shared_queries=4096,
        piece_multiple=wide.keys,
        cuts=Cuts(items, 4 * items, long_piece=4096),
        narrow_queries=narrow.rows // group,
        narrow_cuts=Cuts(3 * items, 6 * items, long_piece=1024),
    )


def attention_for(work: AttentionWork, tiling: Tiling) -> Attend:
    if not launch.uses_triton(work.positions):
        return PlainAttention(work)
    return partial(attend, work=work, tiling=tiling)


def attend(
    queries: Tensor, cache: LayerCache, rule: AttentionRule, *, work: AttentionWork, tiling: Tiling
) -> Tensor:
    count, heads, head_dim = queries.shape
    kv_heads, lists = cache.entries.shape[1], work.work_list
    group = heads // kv_heads
    wide, narrow = choose_tiles(queries, group, head_dim, cache.entries.dtype)
    block_dim = max(triton.next_power_of_2(head_dim), 32)
    overlap = launch.overlap_options(queries.device)
    out = empty_rows(queries, heads * head_dim, queries.dtype).view_as(queries)

    def run(tile: AttentionTile, usual_items: int) -> None:
        """Programs take items in turn, so any grid is right."""
        _attention_kernel[(min(usual_items * kv_heads, MAX_PROGRAMS),)](
            queries, cache.entries, cache.scales, out, work.part_values, work.part_weights,
            lists.sizes, lists.items, work.positions, work.slot_table,
            work.slot_table.stride(0), math.log2(math.e) * (rule.scale or head_dim**-0.5),
            rule.window or 0, math.log2(math.e) * (rule.soft_cap or 0),
            kv_heads, group, head_dim, tile is narrow, tile.rows, tile.keys, block_dim,
            triton.next_power_of_2(tile.rows // group), tile.prefetch,
            num_warps=tile.warps, num_stages=tile.stages, **overlap,
        )  # fmt: skip

    decodes = count if count <= USUAL_DECODES else 0
    if count > tiling.narrow_queries:
        run(wide, (5 * count + 3 * decodes) // 4 // tiling.tile_queries + tiling.cuts.usual)
    if tiling.narrow_queries:
        run(narrow, 5 * decodes // 4 + 2 * tiling.narrow_cuts.usual)
    merge_parts(work, out)
    return out


@triton.jit(do_not_specialize=["table_stride"])
def _attention_kernel(
    queries_ptr, cache_ptr, scales_ptr, out_ptr, part_values_ptr, part_weights_ptr,
    sizes_ptr, items_ptr, positions_ptr, table_ptr, table_stride, scale,
    WINDOW: tl.constexpr, CAP: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, NARROW: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_Q: tl.constexpr,
    PREFETCH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """The narrow launch runs beside the wide one: once a wide program has waited, it need not."""
    wide_tasks, all_tasks = tl.load(sizes_ptr) * KV_HEADS, tl.load(sizes_ptr + 1) * KV_HEADS
    HEADS: tl.constexpr = KV_HEADS * GROUP
    rows, dims = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_D)[None, :]
    heads = rows // GROUP * HEADS + rows % GROUP  # From an item's first, in queries or in parts.
    first_task = tl.program_id(0) + (wide_tasks if NARROW else 0)
    for task in range(first_task, all_tasks if NARROW else wide_tasks, tl.num_programs(0)):
        item, kv_head = items_ptr + task // KV_HEADS * _ITEM_FIELDS, task % KV_HEADS
        first, count, part = tl.load(item), tl.load(item + 1), tl.load(item + 5)
        slots_ptr = table_ptr + tl.load(item + 2).to(tl.int64) * table_stride
        start, end = tl.load(item + 3), tl.load(item + 4)
        positions = tl.load(positions_ptr + first + tl.minimum(rows // GROUP, count - 1))
        # Again in a shape that each warp holds whole, so that reducing them needs no barrier.
        each = tl.load(positions_ptr + first + tl.minimum(tl.arange(0, BLOCK_Q), count - 1))
        # The list has upper bounds; slots past the last query hold nothing yet.
        earliest, end = tl.min(each), tl.minimum(end, tl.max(each) + 1)
        if WINDOW:
            start = tl.maximum(start, earliest + 1 - WINDOW)
        first_head, cells = first.to(tl.int64) * HEADS + kv_head * GROUP, heads * DIM + dims
        is_real = rows < count * GROUP
        inside = is_real & (dims < DIM)
        if OVERLAP and PREFETCH:
            keys = start + tl.arange(0, PREFETCH)
            slots = tl.load(slots_ptr + tl.minimum(keys, end - 1), start < end, 0).to(tl.int64)
            BYTES: tl.constexpr = max(
                BLOCK_D * cache_ptr.dtype.element_ty.primitive_bitwidth // 4, 128
            )
            prefetch_rows(cache_ptr, slots * KV_HEADS + kv_head, 2 * DIM, BYTES)
        if not NARROW or wide_tasks == 0:
            await_previous(OVERLAP)
        else:
            let_next_start(OVERLAP)
        q = tl.load(queries_ptr + first_head * DIM + cells, inside, 0.0, cache_modifier=".cg")
        total, log_mass = _attend_range(
            q, positions, earliest, cache_ptr, scales_ptr, slots_ptr, start, end, kv_head, scale,
            WINDOW, CAP, KV_HEADS, DIM, BLOCK_N,
        )  # fmt: skip
        first_part, is_part = part * HEADS + kv_head * GROUP, part != _WHOLE
        target = tl.where(is_part, part_values_ptr + first_part * DIM, out_ptr + first_head * DIM)
        tl.store(target + cells, total.to(out_ptr.dtype.element_ty), inside)
        tl.store(part_weights_ptr + first_part + heads, log_mass, is_real & is_part)
    # The next kernel waits only for this one, so this one must outlast the one before it.
    if tl.program_id(0) == tl.num_programs(0) - 1:
        await_previous(OVERLAP, BRIEF=True)


@triton.jit
def _attend_range(
    q, positions, earliest, cache_ptr, scales_ptr, slots_ptr, start, end, kv_head, scale,
    WINDOW: tl.constexpr, CAP: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr,
    BLOCK_N: tl.constexpr,
):  # fmt: skip
    """The rows' results, and the base-2 logarithms of their softmaxes' sums."""
    BLOCK_M: tl.constexpr = q.shape[0]
    BLOCK_D: tl.constexpr = q.shape[1]
    FAST_FP8: tl.constexpr = scales_ptr is not None and q.dtype != tl.float32
    # Many rows take FP8 keys as they are, with each query as the sum of two FP8 vectors.
    SPLIT: tl.constexpr = FAST_FP8 and BLOCK_M >= 64
    # Few rows take FP8 values two at a time, since only 16-bit loads can transpose.
    PAIRED: tl.constexpr = FAST_FP8 and not SPLIT
    # FP8 widens to float16 in one instruction, and to bfloat16 in several.
    WIDE: tl.constexpr = tl.float16 if FAST_FP8 else q.dtype
    if SPLIT:
        unit = fp8_scale(tl.max(tl.abs(q), 1, keep_dims=True).to(tl.float32))
        exact, scale = (q.to(tl.float32) * (1 / unit)).to(WIDE), scale * unit
        q = exact.to(tl.float8e4nv)
        q_rest = (exact - q.to(WIDE)).to(tl.float8e4nv)
    else:
        q = q.to(WIDE)
    limits = tl.minimum(positions + 1, end)
    in_view_of_all = tl.minimum(earliest + 1, end)

    peak = tl.full((BLOCK_M, 1), _MASKED, tl.float32)
    mass = tl.zeros((BLOCK_M, 1), tl.float32)
    total = tl.zeros((BLOCK_M, BLOCK_D // 2 if PAIRED else BLOCK_D), tl.float32)
    odd_total = tl.zeros_like(total)
    for block in range(start, end, BLOCK_N):
        keys = block + tl.arange(0, BLOCK_N)
        # Past the end it reads the last slot again: cheaper than a mask, and never a stale NaN.
        slots = tl.load(slots_ptr + tl.minimum(keys, end - 1)).to(tl.uint32).to(tl.int64)
        entries = (slots[:, None] * KV_HEADS + kv_head) * 2
        k = tl.trans(_load_entries(cache_ptr, entries, DIM, BLOCK_D))
        if SPLIT:
            scores = tl.dot(q, k, tl.dot(q_rest, k))
        else:
            scores = tl.dot(q, k.to(WIDE), input_precision="ieee")
        if scales_ptr is not None:
            key_scales, value_scales = tl.split(tl.load(scales_ptr + entries + tl.arange(0, 2)))
            scores *= key_scales[None, :]
        if CAP > 0:
            scores = (2 * tl.sigmoid(scores * (2 * scale / CAP)) - 1) * (CAP / scale)
        if WINDOW:
            scores = tl.where(keys[None, :] > positions - WINDOW, scores, -float("inf"))
        if block + BLOCK_N > in_view_of_all:
            scores = tl.where(keys[None, :] < limits, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1, keep_dims=True) * scale - FAST_FP8 * _LIFT)
        weights, fade = tl.exp2(scores * scale - new_peak), tl.exp2(peak - new_peak)
        peak, mass = new_peak, mass * fade + tl.sum(weights, 1, keep_dims=True)
        if scales_ptr is not None:
            weights *= value_scales[None, :]
        weights = weights.to(WIDE)
        if PAIRED:
            pairs_ptr = cache_ptr.to(tl.pointer_type(tl.float16))
            pairs = _load_entries(pairs_ptr, entries + 1, DIM // 2, BLOCK_D // 2)
            v = _widen_half_of_pairs(pairs, "0x20")
            odd_total = tl.dot(weights, _widen_half_of_pairs(pairs, "0x31"), odd_total * fade)
        else:
            v = _load_entries(cache_ptr, entries + 1, DIM, BLOCK_D).to(WIDE)
        total = tl.dot(weights, v, total * fade, input_precision="ieee")

    mass = tl.where(mass == 0, 1.0, mass)  # Nothing in view: zeros, with the weight _MASKED.
    share = 1 / mass
    result = tl.interleave(total * share, odd_total * share) if PAIRED else total * share
    return result, peak + tl.log2(mass)


@triton.jit
def _load_entries(cache_ptr, entries, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)[None, :]
    if BLOCK == WIDTH:
        return tl.load(cache_ptr + entries * WIDTH + columns)
    return tl.load(cache_ptr + entries * WIDTH + columns, columns < WIDTH, 0.0)


@triton.jit
def _widen_half_of_pairs(pairs, BYTES: tl.constexpr):
    """The first or the second FP8 value in each 16 bits, as float16."""
    return tl.inline_asm_elementwise(
        "{.reg .b32 t; .reg .b16 a, b; prmt.b32 t, $1, 0, " + BYTES + "; mov.b32 {a, b}, t;"
        "cvt.rn.f16x2.e4m3x2 $0, a;}",
        "=r,r", [pairs], tl.float16, is_pure=True, pack=2,
    )  # fmt: skip
