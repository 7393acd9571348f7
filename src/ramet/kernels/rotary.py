"""From the QKV product to attention's inputs: head norms, RoPE and the KV store."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from ramet.kernels import launch
from ramet.kernels.launch import await_previous
from ramet.kernels.norm import Norm, rms_norm_plain


@dataclass(frozen=True, slots=True)
class Placement:
    """Where a step's tokens are, in their sequences and in the cache."""

    positions: Tensor  # [tokens] int32
    slots: Tensor  # [tokens] int32; -1 stores nothing.
    rotations: Tensor  # [max_model_len, head_dim] float32: cosines, then sines.


def rotate_and_store(
    qkv: Tensor,  # [tokens, (heads + 2 * kv_heads) * head_dim]
    head_norms: tuple[Norm, Norm] | None,  # For queries and for keys.
    placement: Placement,
    cache: Tensor,  # [slots, kv_heads, 2, head_dim], written.
    queries: Tensor,  # [tokens, heads, head_dim], written.
) -> None:
    if not launch.uses_triton(qkv):
        rotate_and_store_plain(qkv, head_norms, placement, cache, queries)
        return
    tokens, heads, head_dim = queries.shape
    kv_heads = cache.shape[1]
    query_norm, key_norm = head_norms or (None, None)
    _rotary_kernel[(tokens,)](
        qkv, query_norm and query_norm.weight, key_norm and key_norm.weight,
        placement.positions, placement.slots, placement.rotations, cache, queries,
        query_norm.epsilon if query_norm else 0.0, heads, kv_heads, head_dim // 2,
        *map(triton.next_power_of_2, (heads, kv_heads, head_dim // 2)),
        **launch.overlap_options(qkv.device),
    )  # fmt: skip


def rotate_and_store_plain(
    qkv: Tensor,
    head_norms: tuple[Norm, Norm] | None,
    placement: Placement,
    cache: Tensor,
    queries: Tensor,
) -> None:
    tokens, heads, head_dim = queries.shape
    by_head = qkv.view(tokens, -1, head_dim)
    turning, values = by_head.split([heads + cache.shape[1], cache.shape[1]], dim=1)
    turning = turning.float()
    if head_norms:
        normed = [
            rms_norm_plain(part, Norm(norm.weight.float(), norm.epsilon))
            for part, norm in zip(turning.tensor_split([heads], dim=1), head_norms, strict=True)
        ]
        turning = torch.cat(normed, dim=1)
    cos, sin = placement.rotations.index_select(0, placement.positions)[:, None].chunk(2, dim=2)
    low, high = turning.chunk(2, dim=2)
    turned = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=2).to(qkv.dtype)
    queries.copy_(turned[:, :heads])
    stored = (placement.slots >= 0).nonzero()[:, 0]
    entries = torch.stack([turned[:, heads:], values], dim=2).index_select(0, stored)
    cache.index_copy_(0, placement.slots[stored].long(), entries)


@triton.jit
def _load_halves(head_ptrs, dims, inside, HALF: tl.constexpr):
    low = tl.load(head_ptrs + dims, inside, 0.0).to(tl.float32)
    return low, tl.load(head_ptrs + HALF + dims, inside, 0.0).to(tl.float32)


@triton.jit
def _rotate(low, high, norm_ptr, epsilon, cos, sin, dims, HALF: tl.constexpr):
    if norm_ptr is not None:
        mean_square = tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * HALF)
        scale = tl.rsqrt(mean_square + epsilon)
        low_weight, high_weight = _load_halves(norm_ptr, dims, dims < HALF, HALF)
        low, high = low * scale * low_weight, high * scale * high_weight
    return low * cos - high * sin, high * cos + low * sin


@triton.jit
def _store_halves(head_ptrs, dims, low, high, inside, HALF: tl.constexpr):
    tl.store(head_ptrs + dims, low, inside)
    tl.store(head_ptrs + HALF + dims, high, inside)


@triton.jit
def _rotary_kernel(
    qkv_ptr, query_norm_ptr, key_norm_ptr, positions_ptr, slots_ptr, rotations_ptr,
    cache_ptr, queries_ptr, epsilon,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_KV: tl.constexpr, BLOCK_D: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    DIM: tl.constexpr = 2 * HALF
    token = tl.program_id(0).to(tl.int64)
    dims = tl.arange(0, BLOCK_D)[None, :]
    heads, kv_heads = tl.arange(0, BLOCK_H)[:, None], tl.arange(0, BLOCK_KV)[:, None]
    slot = tl.load(slots_ptr + token).to(tl.int64)
    rotation = rotations_ptr + tl.load(positions_ptr + token) * DIM
    cos, sin = _load_halves(rotation, dims, dims < HALF, HALF)
    is_query = (heads < HEADS) & (dims < HALF)
    is_stored = (kv_heads < KV_HEADS) & (dims < HALF) & (slot >= 0)
    await_previous(OVERLAP, BRIEF=True)

    source = qkv_ptr + token * ((HEADS + 2 * KV_HEADS) * DIM)
    q_low, q_high = _load_halves(source + heads * DIM, dims, is_query, HALF)
    k_low, k_high = _load_halves(source + (HEADS + kv_heads) * DIM, dims, is_stored, HALF)
    v_low, v_high = _load_halves(
        source + (HEADS + KV_HEADS + kv_heads) * DIM, dims, is_stored, HALF
    )
    q_low, q_high = _rotate(q_low, q_high, query_norm_ptr, epsilon, cos, sin, dims, HALF)
    k_low, k_high = _rotate(k_low, k_high, key_norm_ptr, epsilon, cos, sin, dims, HALF)
    entries = cache_ptr + (slot * KV_HEADS + kv_heads) * (2 * DIM)
    _store_halves(queries_ptr + (token * HEADS + heads) * DIM, dims, q_low, q_high, is_query, HALF)
    _store_halves(entries, dims, k_low, k_high, is_stored, HALF)
    _store_halves(entries + DIM, dims, v_low, v_high, is_stored, HALF)
