"""Continuous batching: plans each step, and settles its result."""

from dataclasses import replace

import numpy as np

from ramet.api.messages import (
    Alternatives,
    EngineLimits,
    EngineRequest,
    Finish,
    Ints,
    Scores,
    StepOutput,
    Tokens,
)
from ramet.api.ragged import run_starts
from ramet.api.stats import Stats
from ramet.kernels.work_list import Tiling
from ramet.scheduler.plan import Admission, Draws, Picked, Plan, Probes, StepResult
from ramet.scheduler.plan_builder import Chunk, PlanBuilder
from ramet.scheduler.prefix_tree import PrefixTree
from ramet.scheduler.rows import Rows
from ramet.scheduler.sequence import Sequence
from ramet.scheduler.waiting import WaitingQueue

# An admission leaves each running sequence room for this many tokens, so that it is not undone by
# a preemption in the very next step.
DECODE_HEADROOM = 4


class Scheduler:
    """Every plan must run, in order. A plan may be made before the one before it is settled."""

    def __init__(
        self,
        limits: EngineLimits,
        tiling: Tiling,
        *,
        max_rows: int,
        max_step_tokens: int,
        share_prefixes: bool = True,
        totals: Stats | None = None,
    ) -> None:
        self._tiling = tiling
        self._max_step_tokens = max_step_tokens
        self._totals = totals or Stats()
        self.tree = PrefixTree(limits.kv_cache_tokens, sharing=share_prefixes)
        self.rows = Rows(max_rows, limits)
        self._sequences: dict[int, Sequence] = {}  # By request id, waiting or running.
        self._waiting = WaitingQueue()
        self._prefilling: list[Sequence] = []  # Have a row, and prompt tokens left to schedule.
        self._arrivals = 0
        self._previous_plan: Plan | None = None
        self._output = StepOutput()

    @property
    def busy(self) -> bool:
        return bool(self._sequences)

    def add(self, request: EngineRequest) -> None:
        self._arrivals += 1
        rank = (request.priority, self._arrivals)
        sequence = Sequence(
            request, rank, request.prompt, request.score_from or len(request.prompt)
        )
        self._sequences[request.request_id] = sequence
        self._waiting.add(sequence)
        self._totals.prompt_tokens += len(request.prompt)

    def abort(self, request_id: int) -> None:
        sequence = self._sequences.get(request_id)
        if sequence is None:
            return
        finish = np.array([Finish.ABORT], np.int8)
        if sequence.row >= 0:
            self._report(np.array([sequence.row]), finish)
            return
        self._waiting.remove(self._sequences.pop(request_id))
        ids, counts, cached = np.array([[request_id], [0], [sequence.cached_tokens]])
        nothing = np.empty(0, np.int32), np.empty(0, np.float32)
        self._output.tokens.append(Tokens(ids, counts, finish, cached, *nothing, None))

    def plan(self) -> Plan | None:
        """The next step, or None if nothing can run until an earlier step is settled."""
        rows, builder = self.rows, PlanBuilder(self.rows, self._tiling)
        while len(decodes := rows.runnable_decodes()) > self.tree.available:
            self._preempt(self._last_in_rank())
        starting: list[int] = []
        if self._waiting or self._prefilling:
            starting = self._plan_prefills(builder, len(decodes))
            decodes = rows.runnable_decodes()  # A prefill may have preempted some.
        slots = self.tree.allocate(len(decodes))
        rows.slots[decodes, rows.scheduled[decodes]] = slots
        plan = self._previous_plan = builder.build(decodes, slots, self._previous_plan)
        rows.scheduled[decodes] += 1
        if starting:
            rows.decoding[starting] = True
        if plan:
            self._totals.steps += 1
            self._totals.computed_tokens += len(plan.token_ids)
        return plan

    def settle(self, plan: Plan, result: StepResult) -> None:
        """Take in a step's result, except for rows that have changed hands since."""
        if plan.probes and result.probes:
            self._settle_probes(plan.probes, result.probes)
        if result.draws:
            self._settle_draws(plan.draws, result.draws)

    def take_output(self) -> StepOutput:
        """What has happened since the last call, which must follow every `settle`."""
        output, self._output = self._output, StepOutput()
        return output

    def stats(self) -> Stats:
        return replace(
            self._totals,
            running_requests=len(self.rows.sequences),
            waiting_requests=len(self._waiting),
            free_slots=self.tree.free,
            cached_slots=self.tree.cached,
            held_slots=self.tree.capacity - self.tree.available,
        )

    def _plan_prefills(self, builder: PlanBuilder, decodes: int) -> list[int]:
        """Serve prompts in rank order. Returns the rows that will decode from the next step."""
        starting = []
        while (budget := self._max_step_tokens - decodes - builder.prefill_tokens) > 0:
            sequence = self._next_prefill(builder, decodes)
            if sequence is None or not self._schedule_chunk(sequence, builder, budget):
                break
            self._prefilling.remove(sequence)
            if sequence.request.params:
                starting.append(sequence.row)
        return starting

    def _next_prefill(self, builder: PlanBuilder, decodes: int) -> Sequence | None:
        """The first in rank, if the rest of its prompt has room."""
        begun = min(self._prefilling, key=lambda sequence: sequence.rank, default=None)
        new = self._waiting.first()
        if new and (not begun or new.rank < begun.rank) and self._admit(new, builder, decodes):
            return new
        if not begun or not begun.tip:
            return None
        # Its room was promised, but decodes may have taken it since.
        while begun.prefill_end - begun.tip.end > self.tree.available - decodes:
            if not self._preempt_below(begun, builder):
                return None
        return begun

    def _admit(self, sequence: Sequence, builder: PlanBuilder, decodes: int) -> bool:
        """Give a row to a sequence whose whole prompt has room, at the cost of lower priorities."""
        request, tree = sequence.request, self.tree
        if self.rows.full and not self._preempt_below(sequence, builder):
            return False
        tip = tree.follow(
            tree.hold_root(request.cache_salt), sequence.tokens[: sequence.prefill_end]
        )
        while self.rows.sequences and sequence.prefill_end - tip.end > self._spare_slots(decodes):
            if not self._preempt_below(sequence, builder):
                tree.release(tip)
                return False
        self._waiting.remove(sequence)
        self._prefilling.append(sequence)
        self.rows.occupy(sequence)
        sequence.tip = tip
        tip.copy_path_slots(0, self.rows.slots[sequence.row])
        builder.add_slots(sequence.row, 0, tip.end)
        if request.params:
            builder.admissions.append(Admission(sequence.row, request, sequence.tokens))
        return True

    def _spare_slots(self, decodes: int) -> int:
        promised = sum(s.prefill_end - s.tip.end for s in self._prefilling if s.tip)
        return self.tree.available - promised - decodes - DECODE_HEADROOM * len(self.rows.sequences)

    def _schedule_chunk(self, sequence: Sequence, builder: PlanBuilder, budget: int) -> bool:
        """Run what the tree lacks and what must be read. Returns whether the prompt is through."""
        assert sequence.tip
        row, goal, known = sequence.row, sequence.prefill_end, sequence.tip.end
        # Others may have computed more of this prompt since its last chunk.
        tip = sequence.tip = self.tree.follow(sequence.tip, sequence.tokens[:goal])
        tip.copy_path_slots(known, self.rows.slots[row])
        cached = tip.end

        scheduled = int(self.rows.scheduled[row])
        start = max(scheduled, min(cached, sequence.first_read))
        whole = len(sequence.tokens)
        if (
            cached == whole
            and sequence.first_read == whole - 1
            and builder.share_last_read(sequence)
        ):
            start = whole
        end = min(goal, start + budget)
        if end > cached:
            slots = self.rows.slots[row, cached:end] = self.tree.allocate(end - cached)
            sequence.tip = self.tree.grow(tip, sequence.tokens[cached:end].copy(), slots)
        builder.add_slots(row, known, max(end, cached))
        if end > start:
            builder.add_chunk(Chunk(sequence, start, end, first_stored=cached))

        skipped = max(min(start, len(sequence.request.prompt)) - sequence.reached, 0)
        self._totals.cached_tokens += skipped
        sequence.cached_tokens += skipped
        sequence.reached = max(sequence.reached, end)
        self.rows.cached_tokens[row] = sequence.cached_tokens
        self.rows.scheduled[row] = end
        return end == goal

    def _last_in_rank(self) -> Sequence:
        return max(self.rows.sequences.values(), key=lambda sequence: sequence.rank)

    def _preempt_below(self, sequence: Sequence, builder: PlanBuilder) -> bool:
        """Preempt one sequence of a lower priority, unless the step already prefills it."""
        if not self.rows.runs_below(sequence.request.priority):
            return False
        victim = self._last_in_rank()
        if builder.includes(victim):
            return False
        self._preempt(victim)
        return True

    def _preempt(self, sequence: Sequence) -> None:
        row = sequence.row
        if sequence.request.params:
            self._report(np.array([row]), np.array([Finish.RUNNING], np.int8))
            sequence.tokens = self.rows.tokens[row, : self.rows.length[row]].copy()
        self._release(sequence)
        self._waiting.add(sequence)
        self._totals.preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        """The one way out of a row. Generated tokens enter the tree here."""
        row, tip = sequence.row, sequence.tip
        assert tip
        if self.rows.decoding[row]:
            slots, scheduled = self.rows.slots[row], self.rows.scheduled[row]
            tokens = self.rows.tokens[row, : min(self.rows.length[row], scheduled)]
            shared_end = tip.end
            tip = self.tree.follow(tip, tokens)
            self.tree.deallocate(slots[shared_end : tip.end])
            self.tree.deallocate(slots[len(tokens) : scheduled])
            if (new := slice(tip.end, len(tokens))).stop > new.start:
                tip = self.tree.grow(tip, tokens[new].copy(), slots[new].copy())
        elif sequence in self._prefilling:
            self._prefilling.remove(sequence)
        self.tree.release(tip)
        sequence.tip = None
        self.rows.vacate(row)

    def _report(self, rows: Ints, finishes: Ints, newest: Alternatives | None = None) -> None:
        self._output.tokens.append(self.rows.report(rows, finishes, newest))
        for row in rows[finishes.nonzero()].tolist():
            self._release(self._sequences.pop(self.rows.sequences[row].request.request_id))

    def _settle_draws(self, draws: Draws, picked: Picked) -> None:
        live = (self.rows.admission[draws.rows] == draws.admissions).nonzero()[0]
        rows = draws.rows[live]
        finishes = self.rows.append(rows, picked.token_ids[live], picked.logprobs[live])
        self._totals.generated_tokens += len(rows)
        due = (self.rows.streaming[rows] | (finishes > 0)).nonzero()[0]
        if len(due):
            self._report(
                rows[due], finishes[due], picked.alternatives and picked.alternatives.at(live[due])
            )

    def _settle_probes(self, probes: Probes, picked: Picked) -> None:
        live = self.rows.admission[probes.rows] == probes.admissions
        kept = live.repeat(probes.counts).nonzero()[0]
        rows, counts, logprobs = probes.rows[live], probes.counts[live], picked.logprobs[kept]
        if not len(rows):
            return
        self._output.scores = Scores(
            self.rows.request_id[rows], counts, picked.logits[kept], logprobs,
            picked.alternatives and picked.alternatives.at(kept),
        )  # fmt: skip
        finishes = np.zeros(len(rows), np.int8)
        for index, (row, count) in enumerate(zip(rows.tolist(), counts.tolist(), strict=True)):
            sequence = self.rows.sequences[row]
            sequence.next_score += count
            if not sequence.request.params and sequence.next_score >= len(sequence.tokens):
                finishes[index] = Finish.LENGTH.value
        overflowed = np.logical_or.reduceat(~np.isfinite(logprobs), run_starts(counts))
        finishes[overflowed] = Finish.NOT_FINITE.value
        if finishes.any():
            self._report(rows[finishes > 0], finishes[finishes > 0])
