"""Sums in less than float32 lose what one key in a long FP8 cache holds."""

import math

import numpy as np
import pytest
import torch

from ramet.kernels.attention import attend, choose_tiling
from ramet.kernels.attention_plain import PlainAttention
from ramet.kernels.attention_work import AttentionRule, AttentionWork, DeviceWorkList
from ramet.kernels.kv_cache import LayerCache
from ramet.kernels.quantization import FP8, convert_plain
from ramet.kernels.work_list import Segments, SharedSpans, build_work_list

KEYS, HEADS, DIM, NEEDLE = 2**17, 2, 64, 1000


def one_decode(tiling, device):
    segments = Segments(*np.array([[0], [KEYS - 1], [1]]))
    work = build_work_list(segments, SharedSpans(*np.empty((4, 0), int)), tiling, 5)
    counts = work.sizes
    *lists, positions, table = (
        torch.tensor(array, dtype=torch.int32, device=device).contiguous()
        for array in (counts, work.items, work.parts, work.merges, [KEYS - 1], [range(KEYS)])
    )
    parts = torch.zeros(tiling.max_parts, HEADS, DIM, device=device)
    return AttentionWork(
        DeviceWorkList(*lists), positions, table, parts.bfloat16(), parts[..., 0].clone()
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_one_key_among_128k_keeps_its_share_of_attention(device):
    entries = 0.1 * torch.randn(KEYS, 1, 2, DIM, generator=torch.Generator().manual_seed(0))
    entries[:, 0, 1, 0] += 1  # The haystack's values add up here, and the needle's in the next.
    entries[NEEDLE, 0, 0] = math.log(KEYS) / DIM**0.5
    entries[NEEDLE, 0, 1] = torch.eye(DIM)[1]
    stored = convert_plain(entries.bfloat16(), FP8)
    exact = LayerCache(stored.values, stored.scales).read_plain(torch.arange(KEYS), torch.float32)
    keys, values = exact[:, 0].double().unbind(1)
    expected = (keys.sum(1) / DIM**0.5).softmax(0) @ values
    assert 0.4 < expected[1] < 0.6

    queries = torch.ones(1, HEADS, DIM, dtype=torch.bfloat16, device=device)
    cache = LayerCache(stored.values.to(device), stored.scales.to(device))
    tiling = choose_tiling(queries, HEADS, 1, DIM)
    work = one_decode(tiling, device)
    if device == "cuda":
        found = attend(queries, cache, AttentionRule(), work=work, tiling=tiling)
    else:
        found = PlainAttention(work)(queries, cache, AttentionRule())
    np.testing.assert_allclose(found[0, 0].float().cpu(), expected, atol=0.015)
