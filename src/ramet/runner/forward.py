"""Runs the model over the step that is on the device."""

import gc
from collections.abc import Callable

import torch
from torch import Tensor

from ramet.kernels.attention import Attend, attention_for
from ramet.kernels.attention_work import AttentionWork, DeviceWorkList
from ramet.kernels.rotary import Placement
from ramet.kernels.step_inputs import resolve_tokens
from ramet.kernels.work_list import Tiling
from ramet.models.decoder import Decoder
from ramet.models.places import Allocate
from ramet.models.spec import ModelSpec
from ramet.runner.graphs import Graphs
from ramet.runner.head import HeadRunner
from ramet.runner.step_state import StepState


class Forward:
    def __init__(
        self,
        model: Decoder,
        spec: ModelSpec,
        state: StepState,
        tiling: Tiling,
        dtype: torch.dtype,
        allocate: Allocate,
        head: HeadRunner | None,
    ) -> None:
        self._model, self._state, self._tiling, self._head = model, state, tiling, head
        tokens, device = len(state.tokens), state.tokens.device
        self._rotations = spec.rotations(state.slot_table.shape[1], device)
        self._resolved = torch.zeros(3, tokens + -tokens % 16, dtype=torch.int32, device=device)
        self._residual = allocate((tokens, spec.hidden_size), dtype)
        self._queries = allocate((tokens, spec.heads, spec.head_dim), dtype)
        self._states = allocate((tokens, spec.hidden_size), dtype)
        self._part_values = allocate((tiling.max_parts, spec.heads, spec.head_dim), dtype)
        self._part_weights = allocate((tiling.max_parts, spec.heads), torch.float32)
        self._graphs: tuple[Graphs, Graphs] | None = None

    def __call__(self, tokens: int, reads: int) -> Tensor:
        """The final states of the positions read, [reads, hidden], valid until the next call."""
        halves: tuple[Callable[[int], None], ...] = self._graphs or (self._body, self._tail)
        body, tail = halves
        body(tokens)
        if reads:
            tail(reads)
        return self._states[:reads]

    def capture(self, sizes: list[int]) -> None:
        gc.collect()  # Another engine's memory must not be freed in the middle of a capture.
        torch.cuda.empty_cache()
        pool = torch.cuda.graph_pool_handle()
        self._graphs = Graphs(self._body, sizes, pool), Graphs(self._tail, sizes, pool)
        if self._head:
            self._head.capture(pool)

    def _body(self, size: int) -> None:
        state = self._state
        resolve_tokens(
            state.tokens[:size],
            state.token_count,
            state.row_states,
            state.slot_table,
            self._resolved,
        )
        token_ids, positions, slots = self._resolved[:, :size]
        placement, head = Placement(positions, slots, self._rotations), self._head
        self._model.body(
            token_ids,
            placement,
            self._attention(state.body_work, positions),
            self._residual[:size],
            self._queries[:size],
            head.taps(size) if head else None,
            state.token_count,
        )
        if head:
            head.follow(token_ids, placement)

    def _tail(self, size: int) -> None:
        reads = self._state.reads[:size]
        # Positions first: attention reads them without waiting for the kernel just before it.
        positions = self._resolved[1].index_select(0, reads)
        residual = self._residual.index_select(0, reads)
        queries = self._queries.index_select(0, reads)
        attend = self._attention(self._state.tail_work, positions)
        self._states[:size] = self._model.tail(residual, queries, attend, self._state.read_count)

    def _attention(self, work_list: DeviceWorkList, positions: Tensor) -> Attend:
        work = AttentionWork(
            work_list, positions, self._state.slot_table, self._part_values, self._part_weights
        )
        return attention_for(work, self._tiling)
