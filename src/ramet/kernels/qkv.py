"""The QKV product with `rotate_and_store`: in one kernel, where a tile holds whole heads."""

import triton
import triton.language as tl
from torch import Tensor

from ramet.kernels import launch
from ramet.kernels.bulk_linear import BulkTile, bulk_product, tile_corner
from ramet.kernels.kv_cache import LayerCache
from ramet.kernels.launch import await_previous
from ramet.kernels.linear import Linear, start_projection
from ramet.kernels.linear_tiles import choose_heads_tile
from ramet.kernels.norm import Norm
from ramet.kernels.quantization import Rows
from ramet.kernels.rotary import (
    Placement,
    SteadyKeys,
    load_gains,
    load_halves,
    rotate,
    rotate_and_store,
    store_entry,
    store_halves,
)


def project_and_store(
    x: Rows,
    qkv: Linear,
    head_norms: tuple[Norm, Norm] | None,
    steady: SteadyKeys | None,
    placement: Placement,
    cache: LayerCache,  # Written.
    queries: Tensor,  # Written.
) -> None:
    _, kv_heads, _, head_dim = cache.entries.shape
    tile = None if steady else choose_heads_tile(x, qkv.weight, qkv.dtype, kv_heads, head_dim)
    if tile:
        fused_qkv(x, qkv, head_norms, placement, cache, queries, tile)
    else:
        rotate_and_store(start_projection(x, qkv), head_norms, steady, placement, cache, queries)


def fused_qkv(
    x: Rows,
    qkv: Linear,
    head_norms: tuple[Norm, Norm] | None,
    placement: Placement,
    cache: LayerCache,
    queries: Tensor,
    tile: BulkTile,
) -> None:
    assert tile.persistent
    (tokens, heads, head_dim), weight = queries.shape, qkv.weight
    query_norm, key_norm = head_norms or (None, None)
    _qkv_kernel[tile.grid(x.values, weight.values)](
        *tile.describe(x.values, weight.values), x.scales, weight.scales, qkv.bias,
        query_norm and query_norm.weight, key_norm and key_norm.weight,
        placement.positions, placement.slots, placement.rotations, cache.entries, cache.scales,
        queries, query_norm and query_norm.epsilon, tokens, x.values.shape[1],
        heads, cache.entries.shape[1], head_dim // 2,
        num_warps=tile.warps, num_stages=tile.stages, **launch.overlap_options(queries.device),
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens"])
def _qkv_kernel(
    x_tiles, weight_tiles, x_scales_ptr, weight_scales_ptr, bias_ptr, query_norm_ptr, key_norm_ptr,
    positions_ptr, slots_ptr, rotations_ptr, cache_ptr, scales_ptr, queries_ptr, epsilon,
    tokens, inputs,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    DIM: tl.constexpr = 2 * HALF
    BLOCK_M: tl.constexpr = x_tiles.block_shape[0]
    BLOCK_N: tl.constexpr = weight_tiles.block_shape[0]
    dims = tl.arange(0, HALF)[None, None, :]
    await_previous(OVERLAP)
    first, programs = tl.program_id(0), tl.num_programs(0)
    # Queries, keys and values each have a loop, since a flattened one cannot branch.
    for KIND in tl.static_range(3):
        outputs = (KV_HEADS if KIND else HEADS) * DIM
        before = (HEADS + (KIND - 1) * KV_HEADS) * DIM if KIND else 0
        tiles = tl.cdiv(tokens, BLOCK_M) * (outputs // BLOCK_N)
        for tile in tl.range(first, tiles, programs, flatten=True):
            first_token, first_output = tile_corner(tile, tokens, outputs, BLOCK_M, BLOCK_N)
            total = bulk_product(
                x_tiles, weight_tiles, x_scales_ptr, weight_scales_ptr, bias_ptr, first_token,
                before + first_output, tokens, before + outputs, inputs, BLOCK_N, BLOCK_N,
            )  # fmt: skip
            halves = total.reshape(BLOCK_M, BLOCK_N // DIM, 2, HALF).permute(0, 1, 3, 2)
            low, high = tl.split(halves)
            token = first_token + tl.arange(0, BLOCK_M)[:, None, None]
            head = first_output // DIM + tl.arange(0, BLOCK_N // DIM)[None, :, None]
            if KIND < 2:
                rotation = rotations_ptr + tl.load(positions_ptr + token, token < tokens, 0) * DIM
                cos, sin = load_halves(rotation, dims, dims < HALF, HALF)
                gains = load_gains(key_norm_ptr if KIND else query_norm_ptr, dims, HALF)
                low, high = rotate(low, high, gains, epsilon, cos, sin, HALF)
            if KIND:
                slot = tl.load(slots_ptr + token, token < tokens, -1).to(tl.int64)
                entry = (slot * KV_HEADS + head) * 2 + (KIND - 1)
                store_entry(cache_ptr, scales_ptr, entry, dims, low, high, slot >= 0, HALF)
            else:
                heads = queries_ptr + (token.to(tl.int64) * HEADS + head) * DIM
                store_halves(heads, dims, low, high, token < tokens, HALF)
        first = (first + programs - tiles % programs) % programs
