from dataclasses import replace

import numpy as np
import pytest
import torch

from ramet.kernels.attention import attend, choose_tiling
from ramet.kernels.attention_plain import PlainAttention
from ramet.kernels.attention_work import AttentionRule, AttentionWork, DeviceWorkList
from ramet.kernels.kv_cache import LayerCache
from ramet.kernels.quantization import FP8, convert_plain
from ramet.kernels.work_list import Cuts, Segments, SharedSpans, build_work_list
from support.kernels import assert_matches, each_dtype, moved, normal

# Ten decodes under one span, six of them and a query that is cached under a second, a first
# token, a chunk of a prompt and a long context.
STARTS = np.array([150, 151, 160, 175, 150, 190, 100, 70, 80, 90, 0, 20, 290])
COUNTS = np.array([1, 1, 1, 1, 2, 1, 1, 1, 1, 1, 1, 70, 1])
SPANS = SharedSpans(*np.array([[0, 10, 0, 70], [0, 7, 70, 150]]).T)


def slot_table():
    table = np.random.default_rng(0).permutation(len(STARTS) * 320).reshape(len(STARTS), 320)
    table[:10, :70], table[:7, 70:150] = table[0, :70], table[0, 70:150]
    return torch.tensor(table, dtype=torch.int32)


def obvious_attention(queries, cache, table, rule):
    window, out, group = rule.window, [], queries.shape[1] // cache.shape[1]
    for row, (start, count) in enumerate(zip(STARTS, COUNTS, strict=True)):
        for position in range(start, start + count):
            first = max(position + 1 - window, 0) if window else 0
            entries = cache[table[row, first : position + 1]].float().repeat_interleave(group, 1)
            scores = torch.einsum("hd,khd->hk", queries[len(out)].float(), entries[:, :, 0])
            scores *= rule.scale or queries.shape[2] ** -0.5
            if rule.soft_cap:
                scores = rule.soft_cap * torch.tanh(scores / rule.soft_cap)
            weights = scores.softmax(1)
            out.append(torch.einsum("hk,khd->hd", weights, entries[:, :, 1]))
    return torch.stack(out)


def device_work(tiling, table, queries):
    work = build_work_list(Segments(np.arange(len(STARTS)), STARTS, COUNTS), SPANS, tiling, 5)
    assert 0 < work.wide_items < len(work.items)
    assert len(work.merges) > 10, "no range was cut"
    positions = np.concatenate([np.arange(s, s + n) for s, n in zip(STARTS, COUNTS, strict=True)])
    arrays = (
        work.sizes,
        work.items,
        work.parts,
        work.merges,
        positions,
    )
    *lists, positions = (
        torch.tensor(array, dtype=torch.int32, device=queries.device).contiguous()
        for array in arrays
    )
    values = torch.full((tiling.max_parts, *queries.shape[1:]), torch.nan, device=queries.device)
    scratch = values.to(queries.dtype), values[..., 0].clone()
    return AttentionWork(DeviceWorkList(*lists), positions, table.to(queries.device), *scratch)


@each_dtype
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "rule"),
    [
        (4, 2, 128, AttentionRule()),
        (3, 1, 24, AttentionRule(scale=0.3, soft_cap=2.5)),
        (1, 1, 64, AttentionRule(window=33, scale=0.1)),
    ],
)
@pytest.mark.parametrize("fp8", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_both_forms_match_obvious_attention(triton_device, dtype, heads, kv_heads, dim, rule, fp8):
    table = slot_table()
    queries = normal(COUNTS.sum(), heads, dim, dtype=dtype) * 2
    entries = torch.full((table.numel(), kv_heads, 2, dim), torch.nan, dtype=dtype)
    for row, end in enumerate(STARTS + COUNTS):
        entries[table[row, :end]] = normal(end, kv_heads, 2, dim, dtype=dtype, seed=row + 1)
    stored = convert_plain(entries, FP8 if fp8 else dtype)
    cache = LayerCache(stored.values, stored.scales)
    entries = cache.read_plain(torch.arange(len(entries)), torch.float32)
    expected = obvious_attention(queries, entries, table, rule)
    tiling = choose_tiling(queries.to(triton_device), heads, kv_heads, dim)
    cuts = Cuts(12, 48, 4096)
    tiling = replace(tiling, cuts=cuts, narrow_cuts=cuts, max_shared_queries=32)

    plain = PlainAttention(device_work(tiling, table, queries))
    assert_matches(plain(queries, cache, rule), expected)
    queries, cache = queries.to(triton_device), moved(cache, triton_device)
    work = device_work(tiling, table, queries)
    assert_matches(attend(queries, cache, rule, work=work, tiling=tiling), expected)


def test_a_tile_holds_all_the_query_heads_of_one_kv_head(triton_device):
    tiling = choose_tiling(torch.empty(0, device=triton_device), 48, 1, 128)
    assert (tiling.tile_queries, tiling.narrow_queries) == (1, 0)
