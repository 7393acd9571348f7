"""Chooses one step's prefill chunks."""

from collections.abc import Callable

from ramet.scheduler.compute_share import StepBudget
from ramet.scheduler.plan_builder import Chunk, PlanBuilder
from ramet.scheduler.prefill_queue import PrefillQueue
from ramet.scheduler.prefix_tree import PrefixTree
from ramet.scheduler.residents import Residents
from ramet.scheduler.rows import Rows
from ramet.scheduler.sequence import Sequence


class PrefillPlanner:
    """For one step. Sequences leave the queue while it works on them, and return at the end."""

    def __init__(
        self,
        queue: PrefillQueue,
        residents: Residents,
        rows: Rows,
        tree: PrefixTree,
        preempt: Callable[[Sequence], None],
        decodes: int,
    ) -> None:
        self._queue, self._residents, self._rows, self._tree = queue, residents, rows, tree
        self._preempt, self._decodes = preempt, decodes
        self._admitting = True
        self._taken: set[Sequence] = set()
        self._passed_over: list[Sequence] = []
        self._unfinished: list[Sequence] = []
        self.starting: list[int] = []  # Rows that decode from the next step on.
        self.cached_tokens = 0
        self.could_run = False

    def plan(self, builder: PlanBuilder, budget: StepBudget) -> None:
        queue = self._queue
        refilling = self._decodes < (queue.refill_target or 0)
        while budget.tokens > 0 and (lanes := self._fill_lanes(queue.lanes or 1, refilling)):
            self.could_run, refilling = True, False
            # The short go first, so that what they leave passes on to the long.
            lanes.sort(key=lambda sequence: (sequence.request.priority, sequence.remaining))
            for index, sequence in enumerate(lanes):
                lanes_left = 1 if queue.policy == "shortest-first" else len(lanes) - index
                self._serve(sequence, builder, budget, lanes_left)
            if queue.lanes or self._unfinished or self._passed_over:
                break
        for sequence in self._passed_over:
            queue.add(sequence)
        for sequence in sorted(self._unfinished, key=lambda sequence: sequence.turn):
            queue.add_last(sequence)

    def _fill_lanes(self, count: int, refilling: bool) -> list[Sequence]:
        lanes: list[Sequence] = []
        while len(lanes) < count:
            sequence = self._queue.choose(
                admitting=self._admitting, refilling=refilling and not lanes
            )
            if sequence is None:
                break
            self._queue.remove(sequence)
            self._taken.add(sequence)
            if self._make_room(sequence, sum(lane.missing_slots for lane in lanes)):
                lanes.append(sequence)
            else:
                self._passed_over.append(sequence)
                # Nothing may jump the queue, or a long prompt would never find room.
                self._admitting = False
        return lanes

    def _make_room(self, sequence: Sequence, for_other_lanes: int) -> bool:
        """At the cost of lower priorities. Decodes may have taken the slots that were promised."""
        while True:
            if sequence.row >= 0 or self._residents.admit(sequence, self._decodes):
                room = self._tree.available - self._decodes - for_other_lanes
                if sequence.missing_slots <= room:
                    return True
            if not self._rows.runs_below(sequence.request.priority):
                return False
            victim = self._rows.last_in_rank()
            if victim in self._taken:
                return False
            self._preempt(victim)

    def _serve(
        self, sequence: Sequence, builder: PlanBuilder, budget: StepBudget, lanes_left: int
    ) -> None:
        """Run what the tree lacks, and what must be read."""
        row, goal, last = sequence.row, sequence.prefill_end, len(sequence.tokens) - 1
        cached, first_read = self._residents.catch_up(sequence), sequence.first_read
        start = max(int(self._rows.scheduled[row]), min(cached, first_read))
        if cached > last == first_read and builder.share_last_read(sequence):
            start = end = goal
        else:
            end = start + budget.grant(start, goal - start, first_read, lanes_left)
            if end == start:
                self._passed_over.append(sequence)
                return
            self._residents.extend(sequence, end)
            builder.add_chunk(Chunk(sequence, start, end, first_stored=cached))
        builder.add_slots(row, sequence.slots_sent, max(end, cached))
        sequence.slots_sent = max(end, cached)

        skipped = max(min(start, len(sequence.request.prompt)) - sequence.reached, 0)
        self.cached_tokens += skipped
        sequence.cached_tokens += skipped
        sequence.reached = max(sequence.reached, end)
        sequence.remaining = goal - end
        self._queue.charge(sequence, end - start)
        self._rows.cached_tokens[row] = sequence.cached_tokens
        self._rows.scheduled[row] = end
        if end < goal:
            self._unfinished.append(sequence)
        elif sequence.request.params:
            self.starting.append(row)
