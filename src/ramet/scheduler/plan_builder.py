"""Gathers a step's prefill chunks and decodes, and lays them out as a plan."""

from array import array
from dataclasses import replace

import numpy as np

from ramet.api.messages import Ints
from ramet.api.ragged import expand_runs, run_starts
from ramet.kernels.work_list import Segments, SharedSpans, Tiling
from ramet.scheduler.cost_model import chunk_work
from ramet.scheduler.plan import NEWEST, Admission, Draws, Plan, Probes, SlotWrites
from ramet.scheduler.prefix_tree import Node, as_ints
from ramet.scheduler.rows import Rows
from ramet.scheduler.sequence import Sequence
from ramet.scheduler.sharing import group_by_prefix


class PlanBuilder:
    def __init__(self, rows: Rows, tiling: Tiling) -> None:
        self._rows = rows
        self._tiling = tiling
        self.chunks: list[Sequence] = []  # The owner of each.
        self._chunk_table: list[int] = []  # Each one's row, start, count, reads and first stored.
        self._token_ids, self._slots = array("i"), array("i")
        self._slot_runs: list[int] = []  # Each run's row, start and count.
        self._chunk_ending_at: dict[Node, int] = {}
        self._completed: list[tuple[Sequence, int]] = []  # With the chunk whose last read it takes.

    def add_slots(self, sequence: Sequence) -> None:
        """Those of its path that the device does not have yet."""
        tip, start = sequence.tip, sequence.slots_sent
        assert tip
        if start < tip.end:
            self._slot_runs += sequence.row, start, tip.end - start
            self._slots += tip.slots_from(start)
            sequence.slots_sent = tip.end

    def add_chunk(
        self, sequence: Sequence, start: int, end: int, first_read: int, first_stored: int
    ) -> None:
        """Positions `start` to `end` of a prompt. Those before `first_stored` are cached."""
        assert sequence.tip and sequence.path
        if end == len(sequence.tokens):
            index = self._chunk_ending_at[sequence.tip] = len(self.chunks)
            self._completed.append((sequence, index))
        reads, _ = chunk_work(start, end - start, first_read)
        self.chunks.append(sequence)
        self._chunk_table += sequence.row, start, end - start, reads, first_stored
        self._token_ids += sequence.path[start:end]

    def share_last_read(self, sequence: Sequence) -> bool:
        """Give a fully cached prompt the logits of an equal one in this step, if there is one."""
        assert sequence.tip
        chunk = self._chunk_ending_at.get(sequence.tip)
        if chunk is not None:
            self._completed.append((sequence, chunk))
        return chunk is not None

    def build(self, decodes: SlotWrites, previous: Plan | None) -> Plan | None:
        """`decodes` has their rows in ascending order. `previous` is the step before's plan."""
        if not self.chunks and not len(decodes.rows):
            return None
        steady = not self.chunks and len(decodes.slots) == len(decodes.rows)
        if steady and previous and self._only_decodes(previous, decodes.rows):
            return self._repeat(previous, decodes)
        if not self.chunks and previous and self._same_drafting(previous, decodes):
            return self._redraft(previous, decodes)
        return self._lay_out(decodes)

    def _same_drafting(self, plan: Plan, decodes: SlotWrites) -> bool:
        before, draws = plan.slot_writes, plan.draws
        return (
            len(plan.token_ids) == draws.draft_tokens + len(decodes.rows) == len(decodes.slots)
            and not (plan.admissions or plan.probes)
            and before.counts.tobytes() == decodes.counts.tobytes()
            and before.rows.tobytes() == decodes.rows.tobytes()
            and len(draws.rows) == len(decodes.slots)
            and bool((self._rows.admission[draws.rows] == draws.admissions).all())
        )

    def _redraft(self, plan: Plan, decodes: SlotWrites) -> Plan:
        """Every token of such a step is drawn from, so its draws are in its tokens' order."""
        rows, draws = plan.segments.rows, plan.draws
        segments = Segments(rows, self._rows.scheduled[rows], plan.segments.counts)
        token_ids = self._rows.tokens[draws.rows, self._rows.scheduled[draws.rows] + draws.offsets]
        token_ids[draws.offsets == 0] = NEWEST
        proposals = np.roll(token_ids, -1)  # The first is NEWEST, which is also the mark for none.
        return Plan(
            segments, plan.spans, plan.read_counts, segments.starts, token_ids, decodes,
            [], replace(draws, proposals=proposals), None, repeats=False, same_layout=True,
        )  # fmt: skip

    @staticmethod
    def _only_decodes(plan: Plan, decodes: Ints) -> bool:
        return (
            len(plan.token_ids) == len(decodes)
            and bool((plan.token_ids == NEWEST).all())
            and bool((plan.slot_writes.rows == decodes).all())
        )

    def _repeat(self, plan: Plan, decodes: SlotWrites) -> Plan:
        segments = Segments(plan.segments.rows, plan.segments.starts + 1, plan.segments.counts)
        return Plan(
            segments, plan.spans, plan.read_counts, segments.starts, plan.token_ids, decodes,
            [], plan.draws, None, repeats=True,
        )  # fmt: skip

    def _lay_out(self, decodes: SlotWrites) -> Plan:
        of_chunks = np.array(self._chunk_table, np.int64).reshape(-1, 5).T
        table = np.concatenate([
            of_chunks,
            [decodes.rows, decodes.starts, decodes.counts, decodes.counts, decodes.starts],
        ], axis=1)  # fmt: skip
        ends: Ints = table[1] + table[2]
        order, spans = self._group(table[0], table[2], np.maximum(ends, table[4]))
        place = order.argsort()  # Of the chunks, then of the decodes.
        rows, starts, counts, read_counts, first_stored = table[:, order]
        last_reads = (read_counts.cumsum() - 1)[place]

        token_ids = np.full(counts.sum(), NEWEST, np.int32)
        first_tokens = run_starts(counts)[place]
        if len(decodes.slots) > len(decodes.rows):
            owner, offset = expand_runs(decodes.counts - 1)
            drafts = self._rows.tokens[decodes.rows[owner], decodes.starts[owner] + 1 + offset]
            token_ids[first_tokens[len(self.chunks) + owner] + 1 + offset] = drafts
        if self.chunks:
            owner, offset = expand_runs(of_chunks[2])
            token_ids[first_tokens[owner] + offset] = as_ints(self._token_ids)

        admissions = [
            Admission(s.row, s.request, s.tokens) for s, _ in self._completed if s.request.params
        ]
        return Plan(
            Segments(rows, starts, counts), spans, read_counts, first_stored, token_ids,
            self._slot_writes(decodes), admissions,
            self._draws(decodes, last_reads), self._probes(of_chunks, last_reads), repeats=False,
        )  # fmt: skip

    def _group(self, rows: Ints, counts: Ints, lengths: Ints) -> tuple[Ints, SharedSpans]:
        """Rows too short to share anything go last, without a look at the tree."""
        sequences, is_long = self._rows.sequences, lengths >= self._tiling.min_shared_length
        long = is_long.nonzero()[0]
        tips = [tip for row in rows[long].tolist() if (tip := sequences[row].tip)]
        order, spans = group_by_prefix(tips, counts[long].tolist(), self._tiling)
        return np.concatenate([long[order], (~is_long).nonzero()[0]]), spans

    def _slot_writes(self, decodes: SlotWrites) -> SlotWrites:
        rows, starts, counts = np.array(self._slot_runs, np.int64).reshape(-1, 3).T
        return SlotWrites(
            np.concatenate([rows, decodes.rows]),
            np.concatenate([starts, decodes.starts]),
            np.concatenate([counts, decodes.counts]),
            np.concatenate([as_ints(self._slots), decodes.slots]),
        )

    def _draws(self, decodes: SlotWrites, last_reads: Ints) -> Draws:
        first_draws = [n for s, at in self._completed if s.request.params for n in (s.row, at)]
        first_rows, chunks = np.array(first_draws, np.int64).reshape(-1, 2).T
        ends = np.concatenate([last_reads[chunks], last_reads[len(self.chunks) :]])
        counts = np.concatenate([np.ones_like(first_rows), decodes.counts])
        by_read = ends.argsort(kind="stable")
        owner, offsets = expand_runs(counts[by_read])
        owner = by_read[owner]
        rows = np.concatenate([first_rows, decodes.rows])[owner]
        still_to_come = counts[owner] - 1 - offsets
        proposals, drafted = np.full(len(rows), -1), still_to_come.nonzero()[0]
        cells = rows[drafted], self._rows.length[rows[drafted]] + offsets[drafted]
        proposals[drafted] = self._rows.tokens[cells]
        return Draws(
            rows, self._rows.admission[rows], ends[owner] - still_to_come, offsets, proposals,
            len(drafted), int(self._rows.alternatives[rows].max(initial=0)),
        )  # fmt: skip

    def _probes(self, of_chunks: Ints, last_reads: Ints) -> Probes | None:
        owners, first_reads, token_ids = [], [], []
        for index, sequence in enumerate(self.chunks):
            if sequence.request.score_from:
                _, start, count, read_count, _ = of_chunks[:, index].tolist()
                end = start + count
                if len(scored := sequence.request.prompt[end + 1 - read_count : end + 1]):
                    owners.append(sequence)
                    first_reads.append(last_reads[index] + 1 - read_count)
                    token_ids.append(scored)
        scoring_prompts = len(owners)
        for sequence, index in self._completed:
            if (labels := sequence.request.label_token_ids) is not None:
                owners.append(sequence)
                first_reads.append(last_reads[index])
                token_ids.append(labels)
        if not owners:
            return None
        rows = np.array([sequence.row for sequence in owners])
        counts = np.array([len(tokens) for tokens in token_ids])
        owner, offset = expand_runs(counts)
        return Probes(
            rows,
            self._rows.admission[rows],
            counts,
            np.array(first_reads)[owner] + offset * (owner < scoring_prompts),
            np.concatenate(token_ids),
            max(sequence.request.score_alternatives for sequence in owners),
        )
