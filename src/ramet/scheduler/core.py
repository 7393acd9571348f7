"""Continuous batching: plans each step, and settles its result."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ramet.api.fairness import FairnessOptions, FairnessStatus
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
from ramet.api.ragged import expand_runs, run_starts
from ramet.api.stats import Stats
from ramet.kernels.work_list import Tiling
from ramet.scheduler.backlog import Backlog
from ramet.scheduler.compute_share import Charge, ComputeShare
from ramet.scheduler.cost_model import Work, chunk_work
from ramet.scheduler.plan import Draws, Picked, Plan, Probes, StepResult
from ramet.scheduler.plan_builder import PlanBuilder
from ramet.scheduler.prefill_planner import PrefillPlanner
from ramet.scheduler.prefill_queue import PrefillQueue
from ramet.scheduler.prefix_tree import PrefixTree
from ramet.scheduler.residents import Residents
from ramet.scheduler.rows import Rows
from ramet.scheduler.sequence import Sequence, new_sequence


class Scheduler:
    """Every plan must run and be settled, in order. The next may be made before that."""

    def __init__(
        self,
        limits: EngineLimits,
        tiling: Tiling,
        *,
        max_rows: int,
        max_step_tokens: int,
        share_prefixes: bool = True,
        fairness: FairnessOptions | None = None,
        compute: ComputeShare | None = None,
        totals: Stats | None = None,
    ) -> None:
        """`compute` and `totals` may come from an earlier scheduler, to go on from them."""
        self._tiling = tiling
        self._max_step_tokens = max_step_tokens
        self._fairness = fairness or FairnessOptions()
        self._totals = totals or Stats()
        self.compute = compute or ComputeShare(self._fairness)
        self.tree = PrefixTree(limits.kv_cache_tokens, sharing=share_prefixes)
        self.rows = Rows(max_rows, limits)
        self._residents = Residents(self.rows, self.tree)
        self._sequences: dict[int, Sequence] = {}  # By request id, waiting or running.
        self._backlog = Backlog(self._sequences)
        self._queue = PrefillQueue(self._fairness, max_rows, self._backlog)
        self._arrivals = 0
        self._previous_plan: Plan | None = None
        self._charges: deque[Charge] = deque()  # Of the plans in flight.
        self._shared_slots = 0  # Reads that the last layout's shared spans saved.
        self._output = StepOutput()
        self.on_release: Callable[[Sequence], None] | None = None  # Of one that was decoding.

    @property
    def busy(self) -> bool:
        return bool(self._sequences or self._backlog.arrivals)

    @property
    def has_output(self) -> bool:
        return bool(self._output.tokens or self._output.scores or self.rows.failures)

    def add(self, request: EngineRequest, constraint: Any = None) -> None:
        self._arrivals += 1
        self._totals.prompt_tokens += len(request.prompt)
        if self._queue.first_come and not request.priority:
            self._backlog.add(request, self._arrivals, self.compute.clock, constraint)
            return
        sequence = new_sequence(request, self._arrivals, self.compute.clock, constraint)
        self._sequences[request.request_id] = sequence
        self._estimate_remaining(sequence)
        self._queue.arrive(sequence)

    def end(self, request_id: int, reason: Finish) -> None:
        """End a request early, if it has not ended yet."""
        if request_id in self._backlog.arrivals:
            self._backlog.take(request_id)
        sequence = self._sequences.get(request_id)
        if sequence is None:
            return
        finish = np.array([reason], np.int8)
        if sequence.row >= 0:
            self._report(np.array([sequence.row]), finish)
            return
        if self._sequences.pop(request_id).ticket:
            self._queue.remove(sequence)
        ids, counts, cached = np.array([[request_id], [0], [sequence.cached_tokens]])
        nothing = np.empty(0, np.int32), np.empty(0, np.float32)
        self._output.tokens.append(
            Tokens(ids, counts, finish, cached, *nothing, None, self.rows.weight_version)
        )

    def end_all(self, reason: Finish) -> None:
        for request_id in [*self._sequences, *self._backlog.arrivals]:
            self.end(request_id, reason)

    def restart_scores(self) -> None:
        """Have prompts that have yet to draw scored again. No row may be occupied."""
        for sequence in list(self._sequences.values()):
            request = sequence.request
            if request.score_from and len(sequence.tokens) == len(request.prompt):
                self._queue.remove(sequence)
                sequence.next_score = request.score_from
                self._estimate_remaining(sequence)
                self._queue.add(sequence)

    def preempt_all(self) -> None:
        for sequence in list(self.rows.sequences.values()):
            self._preempt(sequence)

    def decode_work(self, decodes: Ints | None = None) -> Work:
        """That of a step of the decodes alone."""
        decodes = self.rows.runnable_decodes() if decodes is None else decodes
        context = int(self.rows.scheduled[decodes].sum())
        return Work(len(decodes), len(decodes), max(context - self._shared_slots, 0))

    def fit_drafts(self, horizons: Ints) -> Ints:
        """Cut the longest horizons until all fit the step and the cache. Prefill keeps half."""
        room = min(self._max_step_tokens, self.tree.available) - len(self.rows.runnable_decodes())
        room = max(room // 2 if self._queue else room, 0)
        while horizons.sum() > room:
            horizons = np.minimum(horizons, horizons.max() - 1)
        return horizons

    def plan(self, drafts: dict[Sequence, Ints] | None = None) -> Plan | None:
        """The next step, or None if nothing can run until an earlier step is settled.

        With `drafts`, which must fit, no step may be in flight, and this one must be settled next.
        """
        rows, builder = self.rows, PlanBuilder(self.rows, self._tiling)
        while len(decodes := rows.runnable_decodes()) > self.tree.available:
            self._preempt(rows.last_in_rank())
        alone, draft_counts = self.decode_work(decodes), None
        if drafts:
            draft_counts = rows.put_drafts(drafts)
            positions = alone.tokens + int(draft_counts.sum())
            alone = alone._replace(tokens=positions, reads=positions)
        charge = Charge(alone, alone, None)
        starting: list[int] = []
        if self._queue:
            charge, starting = self._plan_prefills(builder, alone)
            decodes = rows.runnable_decodes()  # A prefill may have preempted some.
            if alone.tokens and not len(decodes) and charge.work == alone:
                return self.plan()  # It was given no time, for the sake of decodes that are gone.
        extended = self._residents.extend_decodes(decodes, draft_counts)
        plan = self._previous_plan = builder.build(extended, self._previous_plan)
        rows.scheduled[decodes] += extended.counts
        if starting:
            rows.decoding[starting] = True
        if plan:
            self._charges.append(charge)
            if not (plan.repeats or plan.same_layout):
                self._shared_slots = plan.spans.reads_saved(self._tiling)
            self._totals.steps += 1
            self._totals.draft_tokens += plan.draws.draft_tokens
            self._totals.verified_positions += len(extended.slots)
            self._totals.computed_tokens += len(plan.token_ids)
        return plan

    def settle(self, plan: Plan, result: StepResult) -> Ints | None:
        """Take in a step's result, except for rows that have changed hands since.

        If the step had drafts, returns how many of their tokens were right, by row.
        """
        prefill_seconds = self.compute.settle(self._charges.popleft(), result.seconds)
        self._totals.prefill_seconds += prefill_seconds
        self._totals.decode_seconds += result.seconds - prefill_seconds
        if plan.probes and result.probes:
            self._settle_probes(plan.probes, result.probes)
        return self._settle_draws(plan.draws, result.draws) if result.draws else None

    def seconds_in_flight(self) -> float:
        """How long the steps that are not yet settled should take."""
        return sum(self.compute.model.seconds(charge.work) for charge in self._charges)

    def take_output(self) -> StepOutput:
        """What has happened since the last call, which must follow every `settle`."""
        output, self._output = self._output, StepOutput()
        if self.rows.failures:
            output.failures, self.rows.failures = self.rows.failures, {}
        return output

    def stats(self) -> Stats:
        unfinished = len(self._sequences) + len(self._backlog.arrivals)
        return replace(
            self._totals,
            running_requests=len(self.rows.sequences),
            waiting_requests=unfinished - len(self.rows.sequences),
            free_slots=self.tree.free,
            cached_slots=self.tree.cached,
            held_slots=self.tree.capacity - self.tree.available,
        )

    def fairness(self) -> FairnessStatus:
        compute, queue = self.compute, self._queue
        return FairnessStatus(
            prefill_compute_share=compute.settings.prefill_compute_share,
            prefill_compute_half_life=compute.settings.prefill_compute_half_life,
            effective_prefill_compute_share=compute.share,
            effective_prefill_compute_half_life_seconds=compute.half_life,
            decode_pressure=compute.decode_pressure if self.rows.decoding.any() else 0.0,
            prefill_pressure=self._prefill_pressure(),
            local_prefill_backlog_tokens=queue.tokens + self._backlog.tokens,
            max_parallel_prefills=self._fairness.max_parallel_prefills,
            effective_max_parallel_prefills=queue.lanes,
            prefill_policy=queue.policy,
            decode_refill_target=self._fairness.decode_refill_target,
            effective_decode_refill_target=queue.refill_target,
            runnable_decodes=len(self.rows.runnable_decodes()),
        )

    def _plan_prefills(self, builder: PlanBuilder, decodes: Work) -> tuple[Charge, list[int]]:
        """Returns the step's charge, and the rows that will decode from the next step on."""
        if self.compute.half_life:
            self.compute.prefill_pressure = self._prefill_pressure()
        budget = self.compute.budget(decodes, self._max_step_tokens)
        planner = PrefillPlanner(
            self._queue, self._residents, self.rows, self.tree, self._preempt, decodes.tokens
        )
        planner.plan(builder, budget)
        self._totals.cached_tokens += planner.cached_tokens
        share = self.compute.share if planner.could_run and decodes.tokens else None
        return Charge(budget.work, decodes, share), planner.starting

    def _prefill_pressure(self) -> float:
        """The most, among the prompts at the head of the queue, of 1 + age / time still needed."""

        def pressure(sequence: Sequence) -> float:
            end, count = sequence.prefill_end, sequence.remaining
            reads, pairs = chunk_work(end - count, count, end - 1)
            needed = self.compute.model.seconds(Work(count, reads, 0, pairs))
            return 1 + (self.compute.clock - sequence.arrived_at) / needed if needed else 1.0

        return max(map(pressure, self._queue.foremost()), default=0.0)

    def _estimate_remaining(self, sequence: Sequence) -> None:
        """A long conversation that is mostly cached is short work, where the policy cares."""
        sequence.remaining = sequence.prefill_end
        if self._queue.policy != "round-robin":
            sequence.remaining -= min(self._residents.cached_length(sequence), sequence.first_read)

    def _preempt(self, sequence: Sequence) -> None:
        row = sequence.row
        if sequence.request.params:
            self._report(np.array([row]), np.array([Finish.RUNNING], np.int8))
        self._release([sequence])
        if sequence.request.params:
            sequence.tokens = self.rows.tokens[row, : self.rows.length[row]].copy()
            sequence.prefill_end = len(sequence.tokens)
        self._estimate_remaining(sequence)
        sequence.due = 0  # Its reader is already waiting for the next token.
        self._queue.add(sequence)
        self._totals.preemptions += 1

    def _release(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            if sequence.ticket:
                self._queue.remove(sequence)
            if self.on_release and self.rows.decoding[sequence.row]:
                self.on_release(sequence)
        self._residents.release(sequences)

    def _report(
        self, rows: Ints, finishes: Ints, step: tuple[Alternatives, Ints] | None = None
    ) -> None:
        tokens = self.rows.report(rows, finishes, step)
        self._output.tokens.append(tokens)
        if ended := tokens.request_ids[finishes.nonzero()].tolist():
            self._release(list(map(self._sequences.pop, ended)))

    def _settle_draws(self, draws: Draws, picked: Picked) -> Ints | None:
        finishes = self.rows.finishes(draws.rows, draws.offsets, picked.token_ids, picked.logprobs)
        counts = self.rows.admission[draws.rows] == draws.admissions
        is_last = (picked.token_ids != draws.proposals) | (finishes > 0)
        if draws.draft_tokens:
            ended_before = is_last.cumsum() - is_last
            counts &= ended_before == ended_before[np.arange(len(counts)) - draws.offsets]
        kept, last = counts.nonzero()[0], (counts & is_last).nonzero()[0]
        self.rows.append(
            draws.rows[kept], draws.offsets[kept], picked.token_ids[kept], picked.logprobs[kept]
        )
        self._totals.generated_tokens += len(kept)
        accepted = None
        if draws.draft_tokens:
            drafted = last[draws.proposals[last - draws.offsets[last]] >= 0]
            self._residents.drop_rejected(draws.rows[drafted])
            right = draws.offsets[drafted] + (picked.token_ids == draws.proposals)[drafted]
            self._totals.accepted_tokens += int(right.sum())
            accepted = np.zeros_like(self.rows.length)
            accepted[draws.rows[drafted]] = right
        due = last[self.rows.streaming[draws.rows[last]] | (finishes[last] > 0)]
        if len(due):
            alternatives = (picked.alternatives, due) if picked.alternatives else None
            self._report(draws.rows[due], finishes[due], alternatives)
        return accepted

    def _settle_probes(self, probes: Probes, picked: Picked) -> None:
        live = self.rows.admission[probes.rows] == probes.admissions
        kept = live.repeat(probes.counts).nonzero()[0]
        rows, counts, logprobs = probes.rows[live], probes.counts[live], picked.logprobs[kept]
        if not len(rows):
            return
        sequences = [self.rows.sequences[row] for row in rows.tolist()]
        scored = np.array(
            [s.next_score - (s.request.score_from or s.next_score) for s in sequences]
        )
        places = scored.repeat(counts) + expand_runs(counts)[1]
        self._output.scores = Scores(
            self.rows.request_id[rows], counts, picked.logits[kept], logprobs,
            picked.alternatives and picked.alternatives.at(kept),
            places,
        )  # fmt: skip
        for sequence, count in zip(sequences, counts.tolist(), strict=True):
            sequence.next_score += count
        ended = [not s.request.params and s.next_score >= len(s.tokens) for s in sequences]
        finishes = np.array(ended, np.int8) * Finish.LENGTH.value
        overflowed = np.logical_or.reduceat(~np.isfinite(logprobs), run_starts(counts))
        finishes[overflowed] = Finish.NOT_FINITE.value
        if finishes.any():
            self._report(rows[finishes > 0], finishes[finishes > 0])
