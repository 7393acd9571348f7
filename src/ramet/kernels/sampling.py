"""Gumbel-max sampling, with noise that is a function of a row's key, the position and the token.

It draws a block of the vocabulary by the block's total probability, then a token in that block.
That is as exact as one draw over all tokens, and needs noise for a hundredth of them.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from ramet.kernels import launch
from ramet.kernels.launch import await_previous
from ramet.kernels.row_state import field_ptr, host_view, load_draw, load_float, load_int

BLOCK = 1024  # Seeded samples depend on it.
BLOCKS_PER_PROGRAM = 4
DRAW_FIELDS = 3  # The token id; as float32, its logit, and the logit of a certain token.

# SplitMix64's constants.
_STEP, _FIRST_FACTOR, _SECOND_FACTOR = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_STEP_U64, _FIRST_U64, _SECOND_U64 = map(tl.constexpr, (_STEP, _FIRST_FACTOR, _SECOND_FACTOR))


def mix(state: NDArray[np.uint64], index: NDArray[np.integer]) -> NDArray[np.uint64]:
    """The value at `index` of the SplitMix64 stream that begins at `state`."""
    x = state + (index.astype(np.uint64) + np.uint64(1)) * np.uint64(_STEP)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(_FIRST_FACTOR)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(_SECOND_FACTOR)
    return x ^ (x >> np.uint64(31))


def draw(
    logits: Tensor,  # [draws, vocabulary] float32: those that logprobs are taken from.
    adjusted: Tensor,  # The same after penalties and filters; may be `logits` itself.
    draws: Tensor,  # [draws, DRAW_TABLE_FIELDS] int32
    states: Tensor,  # [rows, FIELDS]
    out: Tensor,  # [draws, DRAW_FIELDS] int32, written.
    tempered: bool,  # Whether logprobs are those after temperature.
) -> None:
    """A token's logprob is its logit less that of a certain one, over any temperature."""
    if not launch.uses_triton(logits):
        draw_plain(logits, adjusted, draws, states, out, tempered)
        return
    count, vocabulary = logits.shape
    blocks = triton.cdiv(vocabulary, BLOCK)
    summaries = logits.new_empty(count, 3, blocks)
    overlap = launch.overlap_options(logits.device)
    _summary_kernel[(triton.cdiv(blocks, BLOCKS_PER_PROGRAM), count)](
        logits, None if adjusted is logits else adjusted, draws, states, summaries,
        vocabulary, BLOCK, BLOCKS_PER_PROGRAM, tempered, **overlap,
    )  # fmt: skip
    _draw_kernel[(count,)](
        logits, adjusted, draws, states, summaries, out,
        vocabulary, BLOCK, triton.next_power_of_2(blocks), tempered, num_warps=8, **overlap,
    )  # fmt: skip


def draw_plain(
    logits: Tensor,
    adjusted: Tensor,
    draws: Tensor,
    states: Tensor,
    out: Tensor,
    tempered: bool,
) -> None:
    count, vocabulary = logits.shape
    rows, offsets, _ = draws.numpy().T
    state, each = host_view(states)[rows], torch.arange(count)
    stream = mix(state["key"], state["newest_position"] + 1 + offsets)[:, None]

    temperature = torch.from_numpy(state["temperature"].copy())[:, None]
    peaks, likeliest = adjusted.max(1)
    divisor = torch.where(temperature > 0, temperature, 1.0)
    scaled = (adjusted - peaks[:, None]).div_(divisor)
    blocks = functional.pad(scaled, (0, -vocabulary % BLOCK), value=-torch.inf).view(
        count, -1, BLOCK
    )
    block_noise = _gumbel_plain(stream, vocabulary + np.arange(blocks.shape[1]))
    block = (blocks.logsumexp(2) + block_noise).argmax(1)
    token_noise = _gumbel_plain(stream, block.numpy()[:, None] * BLOCK + np.arange(BLOCK))
    sampled = block * BLOCK + (blocks[each, block] + token_noise).argmax(1)
    tokens = torch.where(temperature[:, 0] > 0, sampled, likeliest).clamp_(max=vocabulary - 1)

    out[:, 0] = tokens
    certain = (logits / divisor).logsumexp(1) * divisor[:, 0] if tempered else logits.logsumexp(1)
    out[:, 1:] = torch.stack([logits[each, tokens], certain], 1).view(torch.int32)


def _gumbel_plain(stream: NDArray[np.uint64], index: NDArray[np.integer]) -> Tensor:
    uniform = ((mix(stream, index) >> np.uint64(12)).astype(np.float64) + 0.5) * 2.0**-52
    return torch.from_numpy(-np.log(-np.log(uniform))).float()


@triton.jit
def _mix(state, index):
    x = state + (index.to(tl.uint64) + 1) * tl.full((), _STEP_U64, tl.uint64)
    x = (x ^ (x >> 30)) * tl.full((), _FIRST_U64, tl.uint64)
    x = (x ^ (x >> 27)) * tl.full((), _SECOND_U64, tl.uint64)
    return x ^ (x >> 31)


@triton.jit
def _gumbel(stream, index):
    """From 52 random bits: with float32's 24, rare tokens would be drawn too seldom."""
    uniform = ((_mix(stream, index) >> 12).to(tl.float64) + 0.5) * (1.0 / (1 << 52))
    return (-tl.log(-tl.log(uniform))).to(tl.float32)


@triton.jit
def _peak_and_log_mass(x, sharpness):
    """Along the last axis. What is all minus infinity has no mass, and is not NaN."""
    peak = tl.max(x, -1, keep_dims=True)
    finite_peak = tl.where(peak > -float("inf"), peak, 0.0)
    return tl.max(x, -1), tl.log(tl.sum(tl.exp((x - finite_peak) * sharpness), -1))


@triton.jit(do_not_specialize_on_alignment=["draws_ptr"])
def _summary_kernel(
    logits_ptr, adjusted_ptr, draws_ptr, states_ptr, summaries_ptr,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr, TEMPERED: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """For each block: its peak, its mass relative to the peak, and one logit worth all its own."""
    ALL_BLOCKS: tl.constexpr = (VOCABULARY + BLOCK - 1) // BLOCK
    draw = tl.program_id(1).to(tl.int64)
    blocks = tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)
    tokens = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    await_previous(OVERLAP)
    row, _, _ = load_draw(draws_ptr, draw)
    x = tl.load(logits_ptr + draw * VOCABULARY + tokens, tokens < VOCABULARY, -float("inf"))
    temperature = load_float(states_ptr, row, "temperature")
    divisor = tl.where(temperature > 0, temperature, 1.0)
    unit = divisor if TEMPERED else 1.0
    peak, log_mass = _peak_and_log_mass(x, 1 / unit)
    summaries = summaries_ptr + draw * 3 * ALL_BLOCKS + blocks
    tl.store(summaries + 2 * ALL_BLOCKS, peak + unit * log_mass, blocks < ALL_BLOCKS)
    if adjusted_ptr is not None:
        x = tl.load(adjusted_ptr + draw * VOCABULARY + tokens, tokens < VOCABULARY, -float("inf"))
    peak, log_mass = _peak_and_log_mass(x, 1 / divisor)
    tl.store(summaries, peak, blocks < ALL_BLOCKS)
    tl.store(summaries + ALL_BLOCKS, log_mass, blocks < ALL_BLOCKS)


@triton.jit(do_not_specialize_on_alignment=["draws_ptr", "out_ptr"])
def _draw_kernel(
    logits_ptr, adjusted_ptr, draws_ptr, states_ptr, summaries_ptr, out_ptr,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr, TEMPERED: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    ALL_BLOCKS: tl.constexpr = (VOCABULARY + BLOCK - 1) // BLOCK
    draw = tl.program_id(0).to(tl.int64)
    await_previous(OVERLAP)
    row, offset, _ = load_draw(draws_ptr, draw)
    position = load_int(states_ptr, row, "newest_position") + 1 + offset
    key = tl.load(field_ptr(states_ptr, row, "key").to(tl.pointer_type(tl.uint64)))
    stream = _mix(key, position)
    temperature = load_float(states_ptr, row, "temperature")

    blocks = tl.arange(0, BLOCKS)
    summaries = summaries_ptr + draw * 3 * ALL_BLOCKS + blocks
    peaks = tl.load(summaries, blocks < ALL_BLOCKS, -float("inf"))
    log_masses = tl.load(summaries + ALL_BLOCKS, blocks < ALL_BLOCKS, -float("inf"))
    model_sums = tl.load(summaries + 2 * ALL_BLOCKS, blocks < ALL_BLOCKS, -float("inf"))
    peak = tl.max(peaks)
    if temperature > 0:
        peaks = (peaks - peak) / temperature + log_masses + _gumbel(stream, VOCABULARY + blocks)
    first = tl.argmax(peaks, 0) * BLOCK

    tokens = first + tl.arange(0, BLOCK)
    x = tl.load(adjusted_ptr + draw * VOCABULARY + tokens, tokens < VOCABULARY, -float("inf"))
    if temperature > 0:
        x = (x - peak) / temperature + _gumbel(stream, tokens)
    token = tl.minimum(first + tl.argmax(x, 0), VOCABULARY - 1)  # NaN logits give any index.

    unit = tl.where(temperature > 0, temperature, 1.0) if TEMPERED else 1.0
    model_peak, model_mass = _peak_and_log_mass(model_sums, 1 / unit)
    logit = tl.load(logits_ptr + draw * VOCABULARY + token)
    tl.store(out_ptr + draw * 3, token)
    tl.store(out_ptr + draw * 3 + 1, logit.to(tl.int32, bitcast=True))
    tl.store(out_ptr + draw * 3 + 2, (model_peak + unit * model_mass).to(tl.int32, bitcast=True))
