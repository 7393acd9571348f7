"""All of a step's integer state on the device, in one block that one upload a step updates."""

import math

import numpy as np
import torch
from torch import Tensor

from ramet.api.messages import Ints
from ramet.api.ragged import expand_runs, run_starts
from ramet.kernels import row_state
from ramet.kernels.attention_work import DeviceWorkList
from ramet.kernels.step_inputs import TOKEN_FIELDS, scatter_runs
from ramet.kernels.work_list import (
    ITEM_FIELDS,
    MERGE_FIELDS,
    SIZE_FIELDS,
    Segments,
    Tiling,
    WorkList,
    build_work_list,
)
from ramet.models.places import Allocate
from ramet.runner.device import Queue
from ramet.runner.memory_plan import Sizes
from ramet.scheduler.plan import Plan

LOOKAHEAD = 31  # A work list serves this many further steps of the same decodes.
DRAFTED_LOOKAHEAD = 6  # And this many with the same draft lengths, if all are accepted.


class Upload:
    """Runs of values on their way into one block."""

    def __init__(self) -> None:
        self._places: list[Ints | list[int]] = []
        self._lengths: list[Ints | list[int]] = []
        self._values: list[Ints] = []

    def write(self, view: Tensor, values: Ints) -> None:
        """Fill the start of a view of the block."""
        assert values.size <= view.numel()
        self._places.append([int(view.storage_offset())])
        self._lengths.append([values.size])
        self._values.append(values.ravel())

    def write_runs(
        self, table: Tensor, rows: Ints, starts: Ints | int, lengths: Ints, values: Ints
    ) -> None:
        """Fill runs in some rows of a view of the block."""
        self._places.append(rows * table.stride(0) + (starts + int(table.storage_offset())))
        self._lengths.append(lengths)
        self._values.append(values)

    def write_work_list(self, views: DeviceWorkList, lists: WorkList) -> None:
        self.write(views.sizes, lists.sizes)
        self.write(views.items, lists.items)
        self.write(views.parts, lists.parts)
        self.write(views.merges, lists.merges)

    def send(self, block: Tensor, queue: Queue) -> None:
        lengths = np.concatenate(self._lengths)
        pieces = [*self._places, run_starts(lengths), lengths, *self._values]
        packed = np.concatenate(pieces, dtype=np.int32, casting="unsafe")
        scatter_runs(block, queue.upload(packed), len(lengths))


class StepState:
    def __init__(
        self, sizes: Sizes, tiling: Tiling, draft_tiling: Tiling, queue: Queue, allocate: Allocate
    ) -> None:
        self._tiling, self._queue = tiling, queue
        self._steps_ahead = 0  # That the uploaded work lists still serve.
        tokens = sizes.step_tokens
        most_draws = tokens + sizes.rows  # Equal prompts draw without a token of their own.
        work_list = _work_list_shapes(tiling, tokens, sizes.rows)
        shapes = [
            *work_list, *work_list, *_work_list_shapes(draft_tiling, sizes.rows, sizes.rows),
            (1,), (sizes.rows,), (1,), (tokens, TOKEN_FIELDS), (1,), (tokens,),
            (most_draws, row_state.DRAW_TABLE_FIELDS), (most_draws,),
            (sizes.rows, row_state.FIELDS), (sizes.rows, sizes.max_model_len),
        ]  # fmt: skip
        lengths = [math.prod(shape) + -math.prod(shape) % 16 for shape in shapes]
        self._block = allocate((sum(lengths),), torch.int32)
        views = [
            part[: math.prod(shape)].view(shape)
            for part, shape in zip(self._block.split(lengths), shapes, strict=True)
        ]
        self.body_work = DeviceWorkList(*views[:4])
        self.tail_work = DeviceWorkList(*views[4:8])
        self.draft_work = DeviceWorkList(*views[8:12])
        (
            self.draft_count,
            self.draft_rows,  # Those that a head drafts for after the step.
            self.token_count,
            self.tokens,
            self.read_count,
            self.reads,  # The tokens whose positions are read.
            self.draws,
            self.draw_reads,
            self.row_states,
            self.slot_table,
        ) = views[12:]
        self.clear()

    def clear(self) -> None:
        """Make the step all padding. The slot table is large, and is never read unwritten."""
        self._block[: self.slot_table.storage_offset()] = 0

    def changes(self, plan: Plan, new_row_states: Ints) -> Upload:
        """What must be sent for `plan`. `new_row_states` has a row for each of its admissions."""
        upload, writes = Upload(), plan.slot_writes
        upload.write_runs(self.slot_table, writes.rows, writes.starts, writes.counts, writes.slots)
        if plan.admissions:
            rows = np.array([admission.row for admission in plan.admissions])
            lengths = np.full_like(rows, row_state.FIELDS)
            upload.write_runs(self.row_states, rows, 0, lengths, new_row_states.ravel())
        if not plan.repeats:
            self._write_tokens(plan, upload)
        if self._steps_ahead and (plan.repeats or plan.same_layout):
            self._steps_ahead -= 1
        else:
            drafts = plan.draws.draft_tokens
            drafted = drafts > 0 and len(plan.token_ids) == len(plan.segments.rows) + drafts
            self._steps_ahead = LOOKAHEAD if plan.repeats else DRAFTED_LOOKAHEAD * drafted
            stride = int(plan.segments.counts.max()) if drafted else 1
            self._write_work_lists(plan, upload, self._steps_ahead * stride)
        return upload

    def send(self, upload: Upload) -> None:
        upload.send(self._block, self._queue)

    def _write_tokens(self, plan: Plan, upload: Upload) -> None:
        segments = plan.segments
        segment, offset = expand_runs(segments.counts)
        positions = segments.starts[segment] + offset
        stores = positions >= plan.first_stored[segment]
        tokens = np.array([segments.rows[segment], positions, plan.token_ids, stores], np.int32)
        reads = (offset >= (segments.counts - plan.read_counts)[segment]).nonzero()[0]
        upload.write(self.token_count, np.array([len(positions)]))
        upload.write(self.tokens, tokens.T)
        upload.write(self.read_count, np.array([len(reads)]))
        upload.write(self.reads, reads)
        draws = plan.draws
        upload.write(self.draws, np.array([draws.rows, draws.offsets, draws.proposals]).T)
        upload.write(self.draw_reads, draws.reads)

    def _write_work_lists(self, plan: Plan, upload: Upload, lookahead: int) -> None:
        segments, unread = plan.segments, plan.segments.counts - plan.read_counts
        body = tail = build_work_list(segments, plan.spans, self._tiling, lookahead)
        if unread.any():
            reads = Segments(segments.rows, segments.starts + unread, plan.read_counts)
            tail = build_work_list(reads, plan.spans, self._tiling)
        upload.write_work_list(self.body_work, body)
        upload.write_work_list(self.tail_work, tail)


def _work_list_shapes(tiling: Tiling, queries: int, segments: int) -> list[tuple[int, ...]]:
    items = tiling.max_items(queries, segments)
    return [(SIZE_FIELDS,), (items, ITEM_FIELDS), (tiling.max_parts,), (queries, MERGE_FIELDS)]
