"""Moves each row on past its drawn tokens: the first, and another for each draft that was right."""

import triton
import triton.language as tl
from torch import Tensor

from ramet.kernels import launch, row_state
from ramet.kernels.launch import await_previous
from ramet.kernels.row_state import field_ptr, host_view, load_draw, load_int

_GENERATED = tl.constexpr(row_state.GENERATED)


def accept(
    draws: Tensor,  # [draws, DRAW_TABLE_FIELDS] int32
    drawn: Tensor,  # [draws, any] int32, with each token first.
    states: Tensor,  # [rows, FIELDS]: each row's newest token and position are written.
    marks: Tensor,  # [rows, vocabulary] int32: the tokens are counted.
) -> None:
    if not launch.uses_triton(draws):
        accept_plain(draws, drawn, states, marks)
        return
    _acceptance_kernel[(len(draws),)](
        draws, drawn, states, marks, drawn.stride(0), marks.shape[1],
        num_warps=1, **launch.overlap_options(draws.device),
    )  # fmt: skip


def accept_plain(draws: Tensor, drawn: Tensor, states: Tensor, marks: Tensor) -> None:
    table, counts = host_view(states), marks.numpy()
    rows, offsets, proposals = draws.numpy().T
    tokens, index = drawn.numpy()[:, 0], (offsets == 0).nonzero()[0]
    while len(index):
        row, token = rows[index], tokens[index]
        table["newest_token"][row] = token
        table["newest_position"][row] += 1
        counted = table["has_marks"][row] > 0
        counts[row[counted], token[counted]] += row_state.GENERATED
        index = index[token == proposals[index]] + 1


@triton.jit
def _acceptance_kernel(
    draws_ptr, drawn_ptr, states_ptr, marks_ptr,
    STRIDE: tl.constexpr, VOCABULARY: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0)
    await_previous(OVERLAP)
    row, offset, proposal = load_draw(draws_ptr, index)
    if offset == 0:
        position, token = load_int(states_ptr, row, "newest_position"), proposal
        has_marks = load_int(states_ptr, row, "has_marks") != 0
        while token == proposal:
            token = tl.load(drawn_ptr + index * STRIDE)
            _, _, proposal = load_draw(draws_ptr, index)
            tl.atomic_add(marks_ptr + row.to(tl.int64) * VOCABULARY + token, _GENERATED, has_marks)
            index += 1
            position += 1
        tl.store(field_ptr(states_ptr, row, "newest_token"), token)
        tl.store(field_ptr(states_ptr, row, "newest_position"), position)
