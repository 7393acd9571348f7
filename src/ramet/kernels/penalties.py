"""Biases, penalties and `min_tokens`, in vLLM's order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ramet.kernels import launch, row_state
from ramet.kernels.row_state import (
    GENERATED,
    IN_PROMPT,
    STOPS,
    host_view,
    load_draw,
    load_float,
    load_int,
)

BLOCK = 2048
_IN_PROMPT = tl.constexpr(row_state.IN_PROMPT)
_STOPS = tl.constexpr(row_state.STOPS)
_GENERATED = tl.constexpr(row_state.GENERATED)


def penalise(
    logits: Tensor,  # [draws, vocabulary] float32
    draws: Tensor,  # [any, DRAW_TABLE_FIELDS]: those of `logits` last, and all earlier ones.
    states: Tensor,  # [rows, FIELDS]
    marks: Tensor,  # [rows, vocabulary] int32
    biases: Tensor,  # [rows, vocabulary] float32
    out: Tensor,  # Like `logits`, written.
) -> None:
    if not launch.uses_triton(logits):
        penalise_plain(logits, draws, states, marks, biases, out)
        return
    count, vocabulary = logits.shape
    _penalty_kernel[(triton.cdiv(vocabulary, BLOCK), count)](
        logits, draws, states, marks, biases, out, len(draws) - count, vocabulary, BLOCK
    )


def penalise_plain(
    logits: Tensor, draws: Tensor, states: Tensor, marks: Tensor, biases: Tensor, out: Tensor
) -> None:
    out.copy_(logits)
    for index, scores in enumerate(out, start=len(draws) - len(out)):
        row, offset, _ = draws[index].tolist()
        state = host_view(states)[row]
        if state["has_biases"]:
            scores += biases[row]
        if not state["has_marks"]:
            continue
        drafts = draws[index - offset : index, 2]
        row_marks = marks[row].index_add(0, drafts, torch.full_like(drafts, GENERATED))
        tokens = row_marks.nonzero()[:, 0]
        mark, x = row_marks[tokens], scores[tokens]
        counts, penalty = mark // GENERATED, float(state["repetition_penalty"])
        seen = (counts > 0) | (mark & IN_PROMPT > 0)
        x = torch.where(seen, torch.where(x > 0, x / penalty, x * penalty), x)
        x -= float(state["frequency_penalty"]) * counts
        x -= float(state["presence_penalty"]) * (counts > 0)
        if state["newest_position"] + 1 + offset < state["first_stop_position"]:
            x[mark & STOPS > 0] = -torch.inf
        scores[tokens] = x


@triton.jit(do_not_specialize=["first"])
def _penalty_kernel(
    logits_ptr, draws_ptr, states_ptr, marks_ptr, biases_ptr, out_ptr, first,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = tokens < VOCABULARY
    index = first + tl.program_id(1)
    row, offset, _ = load_draw(draws_ptr, index)
    cells = tl.program_id(1).to(tl.int64) * VOCABULARY + tokens
    row_cells = row.to(tl.int64) * VOCABULARY + tokens
    x = tl.load(logits_ptr + cells, inside)
    if load_int(states_ptr, row, "has_biases") != 0:
        x += tl.load(biases_ptr + row_cells, inside)
    if load_int(states_ptr, row, "has_marks") != 0:
        mark = tl.load(marks_ptr + row_cells, inside, 0)
        for earlier in range(index - offset, index):
            _, _, draft = load_draw(draws_ptr, earlier)
            mark += tl.where(tokens == draft, _GENERATED, 0)
        counts, penalty = mark // _GENERATED, load_float(states_ptr, row, "repetition_penalty")
        seen = (counts > 0) | (mark & _IN_PROMPT != 0)
        x = tl.where(seen, tl.where(x > 0, x / penalty, x * penalty), x)
        x -= load_float(states_ptr, row, "frequency_penalty") * counts
        x -= tl.where(counts > 0, load_float(states_ptr, row, "presence_penalty"), 0.0)
        position = load_int(states_ptr, row, "newest_position") + 1 + offset
        too_soon = position < load_int(states_ptr, row, "first_stop_position")
        x = tl.where(too_soon & (mark & _STOPS != 0), -float("inf"), x)
    tl.store(out_ptr + cells, x, inside)
