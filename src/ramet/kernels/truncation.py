"""min-p, top-k and top-p, in vLLM's order. Each is a floor under the logits, so ties stay."""

import math

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from ramet.kernels import launch
from ramet.kernels.row_state import host_view, load_draw, load_float, load_int

BLOCK = 4096
WAYS = 8  # Floors tried in each pass over the logits.


def truncate(logits: Tensor, draws: Tensor, states: Tensor) -> None:
    """Set what each row's filters drop to minus infinity. `logits` is [draws, vocabulary]."""
    if not launch.uses_triton(logits):
        truncate_plain(logits, draws, states)
        return
    count, vocabulary = logits.shape
    block = min(BLOCK, triton.next_power_of_2(vocabulary))
    _truncation_kernel[(count,)](logits, draws, states, vocabulary, block, WAYS, num_warps=16)


def truncate_plain(logits: Tensor, draws: Tensor, states: Tensor) -> None:
    for scores, state in zip(logits, host_view(states)[draws[:, 0].numpy()], strict=True):
        temperature, top_k = float(state["temperature"]), int(state["top_k"])
        if not temperature or not (top_k or state["top_p"] < 1 or state["min_p"]):
            continue
        # NumPy sorts many times faster than PyTorch does on a CPU.
        kept = torch.from_numpy(-np.sort(-scores.numpy()))
        if not kept[0].isfinite():
            continue
        if state["min_p"]:
            kept = kept[kept >= kept[0] + temperature * math.log(state["min_p"])]
        if 0 < top_k < len(kept):
            kept = kept[kept >= kept[top_k - 1]]
        if state["top_p"] < 1:
            mass = ((kept - kept[0]) / temperature).exp().cumsum(0, dtype=torch.float64)
            kept = kept[: int((mass < float(state["top_p"]) * mass[-1]).sum()) + 1]
        scores.masked_fill_(scores < kept[-1], -torch.inf)


@triton.jit
def _to_rank(x):
    """An integer that orders floats as they are ordered."""
    bits = x.to(tl.int32, bitcast=True)
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.int64)


@triton.jit
def _from_rank(rank):
    bits = rank.to(tl.int32)
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def _weigh_above(
    logits_ptr, floors, peak, sharpness, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr
):
    """For each floor, the sum of exp(sharpness * (logit - peak)) over the logits that reach it."""
    totals = tl.zeros((floors.shape[0], BLOCK), tl.float32)
    for block in range(0, VOCABULARY, BLOCK):
        tokens = block + tl.arange(0, BLOCK)[None, :]
        x = tl.load(logits_ptr + tokens, tokens < VOCABULARY, -float("inf"))
        totals += tl.where(x >= floors[:, None], tl.exp((x - peak) * sharpness), 0.0)
    return tl.sum(totals, 1)


@triton.jit
def _highest_floor(
    logits_ptr, floor, peak, sharpness, count, share,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr, WAYS: tl.constexpr,
):  # fmt: skip
    """Raise `floor` while the weight above it is at least `count` plus `share` of what it was."""
    low, high = _to_rank(floor), _to_rank(peak)
    needed = tl.full((), -1.0, tl.float32)
    while low < high:
        stride = (high - low) // WAYS + 1
        ranks = tl.minimum(low + tl.arange(0, WAYS) * stride, high)
        weights = _weigh_above(logits_ptr, _from_rank(ranks), peak, sharpness, VOCABULARY, BLOCK)
        needed = tl.where(needed < 0, count + share * tl.max(weights), needed)
        low = tl.max(tl.where(weights >= needed, ranks, low))
        exact = tl.max((weights == needed).to(tl.int32)) > 0
        high = tl.where(exact, low, tl.minimum(low + stride - 1, high))
    return _from_rank(low)


@triton.jit(do_not_specialize_on_alignment=["draws_ptr"])
def _truncation_kernel(
    logits_ptr, draws_ptr, states_ptr,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr, WAYS: tl.constexpr,
):  # fmt: skip
    row, _, _ = load_draw(draws_ptr, tl.program_id(0))
    logits_ptr += tl.program_id(0).to(tl.int64) * VOCABULARY
    temperature = load_float(states_ptr, row, "temperature")
    top_p, min_p = load_float(states_ptr, row, "top_p"), load_float(states_ptr, row, "min_p")
    top_k = load_int(states_ptr, row, "top_k")
    if (temperature > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0)):
        peaks = tl.full((BLOCK,), -float("inf"), tl.float32)
        troughs = tl.full((BLOCK,), float("inf"), tl.float32)
        for block in range(0, VOCABULARY, BLOCK):
            tokens = block + tl.arange(0, BLOCK)
            x = tl.load(logits_ptr + tokens, tokens < VOCABULARY, -float("inf"))
            peaks = tl.maximum(peaks, x)
            troughs = tl.minimum(troughs, tl.where(x > -float("inf"), x, float("inf")))
        peak, floor = tl.max(peaks), tl.min(troughs)
        if min_p > 0:
            floor = tl.maximum(floor, peak + temperature * tl.log(min_p))
        if top_k > 0:
            floor = _highest_floor(
                logits_ptr, floor, peak, 0.0, top_k, 0.0, VOCABULARY, BLOCK, WAYS
            )
        if top_p < 1:
            floor = _highest_floor(
                logits_ptr, floor, peak, 1 / temperature, 0, top_p, VOCABULARY, BLOCK, WAYS
            )
        for block in range(0, VOCABULARY, BLOCK):
            tokens = block + tl.arange(0, BLOCK)
            x = tl.load(logits_ptr + tokens, tokens < VOCABULARY)
            tl.store(
                logits_ptr + tokens, tl.where(x < floor, -float("inf"), x), tokens < VOCABULARY
            )
