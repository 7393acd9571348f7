"""Chooses one step's prefill chunks."""

from collections.abc import Callable

from ramet.scheduler.compute_share import StepBudget
from ramet.scheduler.plan_builder import PlanBuilder
from ramet.scheduler.prefill_queue import PrefillQueue
from ramet.scheduler.prefix_tree import PrefixTree
from ramet.scheduler.residents import Residents
from ramet.scheduler.rows import Rows
from ramet.scheduler.sequence import Sequence

# Short prompts that took every row in one step would all end in one step too, and the device would
# wait while the host replaced them. Spread over several steps, that work is hidden.
MOST_CHUNKS = 200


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
        if queue.lanes:
            self._serve_lanes(queue.lanes, builder, budget, refilling)
        else:
            self._serve_in_turn(builder, budget, refilling)
        self._rows.write_occupants()
        for sequence in self._passed_over:
            queue.add(sequence)
        for sequence in sorted(self._unfinished, key=lambda sequence: sequence.turn):
            queue.add_last(sequence)

    def _serve_in_turn(self, builder: PlanBuilder, budget: StepBudget, refilling: bool) -> None:
        while budget.tokens > 0 and len(builder.chunks) < MOST_CHUNKS:
            if (sequence := self._take_next(refilling, 0)) is None:
                return
            self._serve(sequence, builder, budget, 1)
            refilling = False
            if self._unfinished or self._passed_over:
                return

    def _serve_lanes(
        self, count: int, builder: PlanBuilder, budget: StepBudget, refilling: bool
    ) -> None:
        lanes: list[Sequence] = []
        while budget.tokens > 0 and len(lanes) < count:
            promised = sum(lane.missing_slots for lane in lanes)
            if (sequence := self._take_next(refilling and not lanes, promised)) is None:
                break
            lanes.append(sequence)
        # The short go first, so that what they leave passes on to the long.
        lanes.sort(key=lambda sequence: (sequence.request.priority, sequence.remaining))
        for index, sequence in enumerate(lanes):
            lanes_left = 1 if self._queue.policy == "shortest-first" else len(lanes) - index
            self._serve(sequence, builder, budget, lanes_left)

    def _take_next(self, refilling: bool, for_other_lanes: int) -> Sequence | None:
        """The next in the queue that has a row and room."""
        while sequence := self._queue.take(self._admitting, refilling):
            self._taken.add(sequence)
            if self._make_room(sequence, for_other_lanes):
                self.could_run = True
                return sequence
            self._passed_over.append(sequence)
            # Nothing may jump the queue, or a long prompt would never find room.
            self._admitting = False
        return None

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
        start = max(self._rows.scheduled.item(row), min(cached, first_read))
        if cached > last == first_read and builder.share_last_read(sequence):
            start = end = goal
        else:
            end = start + budget.grant(start, goal - start, first_read, lanes_left)
            if end == start:
                self._passed_over.append(sequence)
                return
            self._residents.extend(sequence, end)
            builder.add_chunk(sequence, start, end, first_read, cached)
        builder.add_slots(sequence)

        if start > sequence.reached:
            skipped = max(min(start, len(sequence.request.prompt)) - sequence.reached, 0)
            self.cached_tokens += skipped
            sequence.cached_tokens += skipped
            self._rows.cached_tokens[row] = sequence.cached_tokens
        if end > sequence.reached:
            sequence.reached = end
        sequence.remaining = goal - end
        self._queue.charge(sequence, end - start)
        self._rows.scheduled[row] = end
        if end < goal:
            self._unfinished.append(sequence)
        elif sequence.request.params:
            self.starting.append(row)
