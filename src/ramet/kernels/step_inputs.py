"""Unpacks a step's upload, and fills in what only the device knows."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from ramet.api.ragged import expand_runs
from ramet.kernels import launch
from ramet.kernels.row_state import host_view, load_int

BLOCK = 1024
TOKEN_FIELDS = 4  # Row, position, token id (negative: the row's newest, and its position), stores.
_TOKEN_FIELDS = tl.constexpr(TOKEN_FIELDS)


def scatter_runs(target: Tensor, packed: Tensor, runs: int) -> None:
    """`packed` has each run's place in `target`, each run's own start, each length, then values."""
    if launch.uses_triton(target):
        _scatter_kernel[(runs,)](target, packed, runs, BLOCK)
    else:
        scatter_runs_plain(target, packed, runs)


def scatter_runs_plain(target: Tensor, packed: Tensor, runs: int) -> None:
    places, _, lengths = packed[: 3 * runs].view(3, runs).numpy()
    run, offset = expand_runs(lengths)
    target.numpy()[places[run] + offset] = packed.numpy()[3 * runs :]


@triton.jit(do_not_specialize=["runs"])
def _scatter_kernel(target_ptr, packed_ptr, runs, BLOCK: tl.constexpr):
    run = packed_ptr + tl.program_id(0)
    place, start, length = tl.load(run), tl.load(run + runs), tl.load(run + 2 * runs)
    for block in range(0, length, BLOCK):
        offsets = block + tl.arange(0, BLOCK)
        values = tl.load(packed_ptr + 3 * runs + start + offsets, offsets < length)
        tl.store(target_ptr + place + offsets, values, offsets < length)


def resolve_tokens(
    tokens: Tensor,  # [tokens, TOKEN_FIELDS]
    count: Tensor,  # [1]: tokens from here on are padding.
    states: Tensor,  # [rows, FIELDS]
    slot_table: Tensor,  # [rows, max_model_len]
    out: Tensor,  # [3, max tokens], written: ids, positions, and slots to store in or -1.
) -> None:
    if not launch.uses_triton(tokens):
        resolve_tokens_plain(tokens, count, states, slot_table, out)
        return
    _resolve_kernel[(triton.cdiv(len(tokens), 128),)](
        tokens,
        count,
        states,
        slot_table,
        out,
        len(tokens),
        slot_table.stride(0),
        out.stride(0),
        128,
    )


def resolve_tokens_plain(
    tokens: Tensor, count: Tensor, states: Tensor, slot_table: Tensor, out: Tensor
) -> None:
    rows, positions, token_ids, stores = tokens[: int(count)].numpy().T
    state = host_view(states)[rows]
    positions = np.where(token_ids < 0, state["newest_position"], positions)
    token_ids = np.where(token_ids < 0, state["newest_token"], token_ids)
    slots = np.where(stores, slot_table.numpy()[rows, positions], -1)
    out[:, : len(rows)] = torch.from_numpy(np.array([token_ids, positions, slots]))
    out[:, len(rows) : len(tokens)] = torch.tensor([[0], [0], [-1]])


@triton.jit(do_not_specialize=["padded", "table_stride", "out_stride"])
def _resolve_kernel(
    tokens_ptr, count_ptr, states_ptr, table_ptr, out_ptr, padded, table_stride, out_stride,
    BLOCK: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    is_real = index < tl.load(count_ptr)
    token = tokens_ptr + index * _TOKEN_FIELDS
    row, position = tl.load(token, is_real, 0), tl.load(token + 1, is_real, 0)
    token_id, stores = tl.load(token + 2, is_real, 0), tl.load(token + 3, is_real, 0)
    position = tl.where(token_id < 0, load_int(states_ptr, row, "newest_position"), position)
    token_id = tl.where(token_id < 0, load_int(states_ptr, row, "newest_token"), token_id)
    slot = tl.load(table_ptr + row * table_stride + position, stores != 0, -1)
    tl.store(out_ptr + index, token_id, index < padded)
    tl.store(out_ptr + out_stride + index, position, index < padded)
    tl.store(out_ptr + 2 * out_stride + index, slot, index < padded)
