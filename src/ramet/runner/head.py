"""Runs an EAGLE-3 head beside the model.

A token's slot also keeps its fused state, and the head's entry for that token and the state before
it. Both depend on the prefix alone and are written whenever the model runs the token, so the head
needs nothing from the scheduler to follow sharing, chunks and preemption.

The first token has no entry. The head's position p is therefore the sequence's p + 1.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ramet.api.ragged import expand_runs
from ramet.kernels.attention import attention_for
from ramet.kernels.attention_work import AttentionWork
from ramet.kernels.rotary import Placement
from ramet.kernels.row_state import DRAW_TABLE_FIELDS, word
from ramet.kernels.sampling import DRAW_FIELDS, draw
from ramet.kernels.work_list import Segments, SharedSpans, build_work_list
from ramet.models.decoder import Decoder
from ramet.models.eagle import EagleHead
from ramet.runner.device import Queue, wait_and_time
from ramet.runner.graphs import Graphs, graph_sizes
from ramet.runner.head_memory import HeadBuffers, HeadMemory
from ramet.runner.row_settings import RowSettings
from ramet.runner.step_state import StepState, Upload
from ramet.scheduler.plan import DraftOrder, HeadDrafts


class HeadRunner:
    def __init__(
        self,
        model: EagleHead,
        target: Decoder,
        memory: HeadMemory,
        buffers: HeadBuffers,
        state: StepState,
        settings: RowSettings,
        queue: Queue,
        logits: Tensor,  # [positions at a time, vocabulary] float32 scratch
    ) -> None:
        self._model, self._buffers, self._logits = model, buffers, logits
        self._write_logits = (model if model.spec.has_output else target).logits
        self._state, self._settings, self._queue = state, settings, queue
        self.tiling, self._depth = memory.tiling, memory.depth
        (self._rows, self._length), depth = state.slot_table.shape, memory.depth
        self._rotations = model.spec.layer.rotations(self._length, queue.device)

        def table(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=queue.device)

        padded = self._rows + -self._rows % 16  # Kernels are compiled for aligned tensors.
        self._counting = torch.arange(max(padded, depth + 1), device=queue.device).int()
        self._positions, self._slots = table(depth, padded), table(depth + 1, padded)
        self._draws = table(depth, padded, DRAW_TABLE_FIELDS)
        self._draws[:, :, 1] = self._counting[:depth, None]
        self._drawn = table(depth, padded, DRAW_FIELDS)
        self._graphs: Graphs | None = None

    def taps(self, size: int) -> dict[int, Tensor]:
        return {layer: tap[:size] for layer, tap in self._buffers.taps.items()}

    def follow(self, token_ids: Tensor, placement: Placement) -> None:
        """Store what the step's tokens need, from the taps that the model has just written."""
        states, size, slots = self._buffers.states, len(token_ids), placement.slots
        taps = self.taps(size)
        states[slots] = self._model.fuse([taps[layer] for layer in self._model.spec.taps])
        has_no_entry = (slots < 0) | (placement.positions == 0)
        before = (placement.positions - 1).clamp_(min=0)
        shifted = Placement(before, slots.masked_fill(has_no_entry, -1), self._rotations)
        slots_before = self._state.slot_table[self._state.tokens[:size, 0], before]
        states_before = states[slots_before.masked_fill_(has_no_entry, -1)]
        self._model.store(token_ids, states_before, shifted, self._buffers.cache)

    def draft(self, order: DraftOrder) -> Callable[[], HeadDrafts]:
        count, queue = len(order.rows), self._queue
        with queue.active():
            started = queue.mark()
            self._state.send(self._inputs(order))
            (self._graphs or self._passes)(count)
            drawn, done = queue.download(self._drawn[:, :count].contiguous()), queue.mark()
        divisors = self._settings.divisors[order.rows, None]

        @np.errstate(all="ignore")  # A head that overflows is only never right.
        def collect() -> HeadDrafts:
            wait_and_time(started, done)
            token_ids, logit, certain = drawn.numpy().T
            logprobs = (logit.view(np.float32) - certain.view(np.float32)) / divisors
            return HeadDrafts(token_ids, np.exp(logprobs))

        return collect

    def warm_up(self) -> None:
        """The order on the device must be all padding."""
        self._passes(self._rows)

    def capture(self, pool: Any) -> None:
        self._graphs = Graphs(self._passes, graph_sizes(self._rows), pool)

    def _inputs(self, order: DraftOrder) -> Upload:
        upload, state, (rows, ends, spans) = (
            Upload(),
            self._state,
            (order.rows, order.ends, order.spans),
        )
        # Passes store in the slots of rejected drafts, and past those in the row's spare ones.
        counts = np.minimum(self._length - ends, self._depth)
        owner, offset = expand_runs(counts)
        spare = len(self._buffers.states) - 1 + rows[owner] * self._depth + offset
        upload.write_runs(state.slot_table, rows, ends, counts, spare)
        upload.write(state.draft_count, np.array([len(rows)]))
        upload.write(state.draft_rows, rows)
        shifted = SharedSpans(
            spans.lows, spans.highs, np.maximum(spans.starts - 1, 0), spans.ends - 1
        )
        segments = Segments(rows, ends - 1, np.ones_like(rows))
        work = build_work_list(segments, shifted, self.tiling, self._depth - 1)
        upload.write_work_list(state.draft_work, work)
        return upload

    def _passes(self, size: int) -> None:
        """Each token is drawn with the noise that the model will use there, so that they agree."""
        model, buffers, state = self._model, self._buffers, self._state
        token_ids = self._place(size)
        states = buffers.states[self._slots[0, :size]]
        logits = self._logits[:size].fill_(-torch.inf)
        for index in range(self._depth):
            positions, slots = self._positions[index, :size], self._slots[index + 1, :size]
            placement = Placement(positions, slots, self._rotations)
            residual, queries = model.store(token_ids, states, placement, buffers.cache)
            work = AttentionWork(
                state.draft_work, positions, state.slot_table[:, 1:],
                buffers.part_values, buffers.part_weights,
            )  # fmt: skip
            attend = attention_for(work, self.tiling)
            final, states = model.finish(residual, queries, attend, buffers.cache)
            parts = (
                each[:size].split(len(logits))
                for each in (final, self._draws[index], self._drawn[index])
            )
            for chunk, draws, drawn in zip(*parts, strict=True):
                scores = logits[: len(chunk)]
                self._write_logits(chunk, scores)
                draw(scores, scores, draws, state.row_states, drawn, tempered=True)
            token_ids = self._drawn[index, :size, 0]

    def _place(self, size: int) -> Tensor:
        """Write every pass's inputs well before a kernel reads them. Returns the newest tokens."""
        state, rows = self._state, self._state.draft_rows[:size]
        newest = state.row_states.index_select(0, rows)
        # From the position before the newest. A pass beyond the context is never used.
        reached = newest[:, word("newest_position")] - 1 + self._counting[: self._depth + 1, None]
        reached.clamp_(0, self._length - 1)
        self._positions[:, :size] = reached[:-1].clamp(max=max(self._length - 2, 0))
        is_padding = self._counting[:size] >= state.draft_count
        self._slots[:, :size] = state.slot_table[rows, reached].masked_fill_(is_padding, -1)
        self._draws[:, :size, 0] = rows
        return newest[:, word("newest_token")]
