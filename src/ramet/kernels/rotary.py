"""From the QKV product to attention's inputs: head norms, RoPE and the KV store."""

from dataclasses import dataclass
from functools import cached_property

import torch
import triton
import triton.language as tl
from torch import Tensor

from ramet.kernels import launch
from ramet.kernels.kv_cache import LayerCache
from ramet.kernels.launch import await_previous
from ramet.kernels.norm import Norm, rms_norm_plain
from ramet.kernels.product import Product, load_product
from ramet.kernels.quantization import convert_plain, fp8_scale
from ramet.kernels.selection import Selection, select, selection_of


@dataclass(frozen=True)
class Placement:
    """Where a step's tokens are, in their sequences and in the cache."""

    positions: Tensor  # [tokens] int32
    slots: Tensor  # [tokens] int32; -1 stores nothing.
    rotations: Tensor  # [max_model_len, head_dim] float32: cosines, then sines.

    @cached_property
    def turns_plain(self) -> tuple[Tensor, Tensor]:
        """[tokens, 1, head_dim]: factors for a head, and for it with its halves swapped."""
        cos, sin = self.rotations.index_select(0, self.positions)[:, None].chunk(2, dim=2)
        return torch.cat([cos, cos], dim=2), torch.cat([-sin, sin], dim=2)

    @cached_property
    def stores_plain(self) -> tuple[Selection, Selection]:
        """The tokens that are stored, and their slots."""
        stored = (self.slots >= 0).nonzero()[:, 0]
        return selection_of(stored), selection_of(self.slots[stored])


@dataclass(frozen=True, slots=True)
class SteadyKeys:
    """The part of a key bias that RoPE hardly turns, which is left out of an FP8 cache.

    Some models have biases there that dwarf the keys, and would take all of their precision.
    Taking one vector from every key moves a query's scores alike, so attention is unchanged.
    """

    bias: Tensor  # [kv_heads, head_dim]
    first: int  # The first steady channel in each half of a head.


def rotate_and_store(
    qkv: Product,  # [tokens, (heads + 2 * kv_heads) * head_dim]
    head_norms: tuple[Norm, Norm] | None,  # For queries and for keys.
    steady: SteadyKeys | None,
    placement: Placement,
    cache: LayerCache,  # Written.
    queries: Tensor,  # [tokens, heads, head_dim], written.
) -> None:
    if not launch.uses_triton(queries):
        rotate_and_store_plain(qkv.finished(), head_norms, steady, placement, cache, queries)
        return
    tokens, heads, head_dim = queries.shape
    kv_heads = cache.entries.shape[1]
    query_norm, key_norm = head_norms or (None, None)
    _rotary_kernel[(tokens,)](
        *qkv.arguments, query_norm and query_norm.weight, key_norm and key_norm.weight,
        steady and steady.bias, placement.positions, placement.slots, placement.rotations,
        cache.entries, cache.scales, queries, query_norm and query_norm.epsilon,
        steady.first if steady else 0, heads, kv_heads, head_dim // 2,
        *map(triton.next_power_of_2, (heads, kv_heads, head_dim // 2)),
        **launch.overlap_options(queries.device),
    )  # fmt: skip


def rotate_and_store_plain(
    qkv: Tensor,
    head_norms: tuple[Norm, Norm] | None,
    steady: SteadyKeys | None,
    placement: Placement,
    cache: LayerCache,
    queries: Tensor,
) -> None:
    tokens, heads, head_dim = queries.shape
    kv_heads = cache.entries.shape[1]
    turning, values = qkv.view(tokens, -1, head_dim).split_with_sizes(
        [heads + kv_heads, kv_heads], 1
    )
    turning = turning.float()
    if head_norms:
        normed = [
            rms_norm_plain(part, Norm(norm.weight.float(), norm.epsilon))
            for part, norm in zip(turning.tensor_split([heads], dim=1), head_norms, strict=True)
        ]
        turning = torch.cat(normed, dim=1)
    (cos, sin), (stored, slots) = placement.turns_plain, placement.stores_plain
    turned = turning.roll(head_dim // 2, 2).mul_(sin).addcmul_(turning, cos)
    turned_queries, keys = turned.split_with_sizes([heads, kv_heads], 1)
    queries.copy_(turned_queries)
    if steady:
        keys = keys - steady.bias * (torch.arange(head_dim) % (head_dim // 2) >= steady.first)
    pairs = torch.stack([keys, values], dim=2)
    entries = convert_plain(select(pairs, stored), cache.entries.dtype)
    cache.entries[slots] = entries.values.to(cache.entries.dtype)
    if cache.scales is not None and entries.scales is not None:
        cache.scales[slots] = entries.scales


@triton.jit
def load_halves(head_ptrs, dims, inside, HALF: tl.constexpr):
    low = tl.load(head_ptrs + dims, inside, 0.0).to(tl.float32)
    return low, tl.load(head_ptrs + HALF + dims, inside, 0.0).to(tl.float32)


@triton.jit
def load_gains(norm_ptr, dims, HALF: tl.constexpr):
    return (1.0, 1.0) if norm_ptr is None else load_halves(norm_ptr, dims, dims < HALF, HALF)


@triton.jit
def rotate(low, high, gains, epsilon, cos, sin, HALF: tl.constexpr):
    """The head is normed first, unless `epsilon` is None."""
    if epsilon is not None:
        mean_square = tl.sum(low * low + high * high, -1, keep_dims=True) / (2 * HALF)
        scale = tl.rsqrt(mean_square + epsilon)
        low, high = low * scale * gains[0], high * scale * gains[1]
    return low * cos - high * sin, high * cos + low * sin


@triton.jit
def store_halves(head_ptrs, dims, low, high, inside, HALF: tl.constexpr):
    tl.store(head_ptrs + dims, low.to(head_ptrs.dtype.element_ty), inside)
    tl.store(head_ptrs + HALF + dims, high.to(head_ptrs.dtype.element_ty), inside)


@triton.jit
def store_entry(cache_ptr, scales_ptr, entry, dims, low, high, is_stored, HALF: tl.constexpr):
    if scales_ptr is not None:
        scale = fp8_scale(tl.max(tl.maximum(tl.abs(low), tl.abs(high)), -1, keep_dims=True))
        tl.store(scales_ptr + entry, scale, is_stored)
        low, high = low * (1 / scale), high * (1 / scale)
    store_halves(cache_ptr + entry * (2 * HALF), dims, low, high, is_stored & (dims < HALF), HALF)


@triton.jit
def _load_heads(
    product_ptr, row_scales_ptr, output_scales_ptr, PARTS: tl.constexpr,
    token, heads, dims, inside, WIDTH: tl.constexpr, HALF: tl.constexpr,
):  # fmt: skip
    tokens, columns = tl.num_programs(0), heads * 2 * HALF + dims
    low = load_product(
        product_ptr, row_scales_ptr, output_scales_ptr, PARTS,
        tokens, token, columns, inside, WIDTH,
    )  # fmt: skip
    high = load_product(
        product_ptr, row_scales_ptr, output_scales_ptr, PARTS,
        tokens, token, HALF + columns, inside, WIDTH,
    )  # fmt: skip
    return low, high


@triton.jit
def _rotary_kernel(
    product_ptr, row_scales_ptr, output_scales_ptr, PARTS: tl.constexpr,
    query_norm_ptr, key_norm_ptr, key_bias_ptr, positions_ptr, slots_ptr, rotations_ptr,
    cache_ptr, scales_ptr, queries_ptr, epsilon,
    FIRST_STEADY: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_KV: tl.constexpr, BLOCK_D: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    DIM: tl.constexpr = 2 * HALF
    token = tl.program_id(0).to(tl.int64)
    dims = tl.arange(0, BLOCK_D)[None, :]
    heads, kv_heads = tl.arange(0, BLOCK_H)[:, None], tl.arange(0, BLOCK_KV)[:, None]
    slot = tl.load(slots_ptr + token).to(tl.int64)
    rotation = rotations_ptr + tl.load(positions_ptr + token) * DIM
    cos, sin = load_halves(rotation, dims, dims < HALF, HALF)
    query_gains = load_gains(query_norm_ptr, dims, HALF)
    key_gains = load_gains(key_norm_ptr, dims, HALF)
    is_query = (heads < HEADS) & (dims < HALF)
    is_stored = (kv_heads < KV_HEADS) & (slot >= 0)
    is_key = is_stored & (dims < HALF)
    await_previous(OVERLAP, BRIEF=True)

    WIDTH: tl.constexpr = (HEADS + 2 * KV_HEADS) * DIM
    q_low, q_high = _load_heads(
        product_ptr, row_scales_ptr, output_scales_ptr, PARTS,
        token, heads, dims, is_query, WIDTH, HALF,
    )  # fmt: skip
    k_low, k_high = _load_heads(
        product_ptr, row_scales_ptr, output_scales_ptr, PARTS,
        token, HEADS + kv_heads, dims, is_key, WIDTH, HALF,
    )  # fmt: skip
    v_low, v_high = _load_heads(
        product_ptr, row_scales_ptr, output_scales_ptr, PARTS,
        token, HEADS + KV_HEADS + kv_heads, dims, is_key, WIDTH, HALF,
    )  # fmt: skip
    q_low, q_high = rotate(q_low, q_high, query_gains, epsilon, cos, sin, HALF)
    k_low, k_high = rotate(k_low, k_high, key_gains, epsilon, cos, sin, HALF)
    if key_bias_ptr is not None:
        is_steady = is_key & (dims >= FIRST_STEADY)
        bias_low, bias_high = load_halves(key_bias_ptr + kv_heads * DIM, dims, is_steady, HALF)
        k_low, k_high = k_low - bias_low, k_high - bias_high
    entry = (slot * KV_HEADS + kv_heads) * 2
    store_halves(queries_ptr + (token * HEADS + heads) * DIM, dims, q_low, q_high, is_query, HALF)
    store_entry(cache_ptr, scales_ptr, entry, dims, k_low, k_high, is_stored, HALF)
    store_entry(cache_ptr, scales_ptr, entry + 1, dims, v_low, v_high, is_stored, HALF)
