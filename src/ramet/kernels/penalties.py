"""Biases, penalties and `min_tokens`, in vLLM's order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ramet.kernels import launch, row_state
from ramet.kernels.row_state import GENERATED, IN_PROMPT, STOPS, host_view, load_float, load_int

BLOCK = 2048
_IN_PROMPT = tl.constexpr(row_state.IN_PROMPT)
_STOPS = tl.constexpr(row_state.STOPS)
_GENERATED = tl.constexpr(row_state.GENERATED)


def penalise(
    logits: Tensor,  # [draws, vocabulary] float32
    rows: Tensor,  # [draws] int32
    states: Tensor,  # [rows, FIELDS]
    marks: Tensor,  # [rows, vocabulary] int32
    biases: Tensor,  # [rows, vocabulary] float32
    out: Tensor,  # Like `logits`, written.
) -> None:
    if not launch.uses_triton(logits):
        penalise_plain(logits, rows, states, marks, biases, out)
        return
    draws, vocabulary = logits.shape
    _penalty_kernel[(triton.cdiv(vocabulary, BLOCK), draws)](
        logits, rows, states, marks, biases, out, vocabulary, BLOCK
    )


def penalise_plain(
    logits: Tensor, rows: Tensor, states: Tensor, marks: Tensor, biases: Tensor, out: Tensor
) -> None:
    out.copy_(logits)
    for scores, row in zip(out, rows.tolist(), strict=True):
        state = host_view(states)[row]
        if state["has_biases"]:
            scores += biases[row]
        if not state["has_marks"]:
            continue
        tokens = marks[row].nonzero()[:, 0]
        mark, x = marks[row, tokens], scores[tokens]
        counts, penalty = mark // GENERATED, float(state["repetition_penalty"])
        seen = (counts > 0) | (mark & IN_PROMPT > 0)
        x = torch.where(seen, torch.where(x > 0, x / penalty, x * penalty), x)
        x -= float(state["frequency_penalty"]) * counts
        x -= float(state["presence_penalty"]) * (counts > 0)
        if state["newest_position"] + 1 < state["first_stop_position"]:
            x[mark & STOPS > 0] = -torch.inf
        scores[tokens] = x


@triton.jit(do_not_specialize_on_alignment=["rows_ptr"])
def _penalty_kernel(
    logits_ptr, rows_ptr, states_ptr, marks_ptr, biases_ptr, out_ptr,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = tokens < VOCABULARY
    row = tl.load(rows_ptr + tl.program_id(1))
    cells = tl.program_id(1).to(tl.int64) * VOCABULARY + tokens
    row_cells = row.to(tl.int64) * VOCABULARY + tokens
    x = tl.load(logits_ptr + cells, inside)
    if load_int(states_ptr, row, "has_biases") != 0:
        x += tl.load(biases_ptr + row_cells, inside)
    if load_int(states_ptr, row, "has_marks") != 0:
        mark = tl.load(marks_ptr + row_cells, inside, 0)
        counts, penalty = mark // _GENERATED, load_float(states_ptr, row, "repetition_penalty")
        seen = (counts > 0) | (mark & _IN_PROMPT != 0)
        x = tl.where(seen, tl.where(x > 0, x / penalty, x * penalty), x)
        x -= load_float(states_ptr, row, "frequency_penalty") * counts
        x -= tl.where(counts > 0, load_float(states_ptr, row, "presence_penalty"), 0.0)
        position = load_int(states_ptr, row, "newest_position") + 1
        too_soon = position < load_int(states_ptr, row, "first_stop_position")
        x = tl.where(too_soon & (mark & _STOPS != 0), -float("inf"), x)
    tl.store(out_ptr + cells, x, inside)
