"""The sequences with prompt tokens left to schedule, in the orders that the policies need."""

import heapq
from collections.abc import Callable
from typing import Any

from ramet.api.fairness import FairnessOptions
from ramet.scheduler.backlog import Backlog
from ramet.scheduler.sequence import Sequence

Key = Callable[[Sequence], tuple[int, ...]]

AUTO_LANES = 4
# Under shortest-first a prompt is overdue once this many times its length has been served since it
# arrived. Overdue prompts, the longest overdue first, get half of all service.
PATIENCE = 8
LEAST_SERVICE = 32  # A cached prompt computes nothing, but it does take a row from others.


def by_arrival(sequence: Sequence) -> tuple[int, ...]:
    return sequence.rank


def by_last_service(sequence: Sequence) -> tuple[int, ...]:
    return sequence.request.priority, sequence.turn


def by_remaining(sequence: Sequence) -> tuple[int, ...]:
    return sequence.request.priority, sequence.remaining, *sequence.rank


def by_due(sequence: Sequence) -> tuple[int, ...]:
    return sequence.request.priority, sequence.due, *sequence.rank


class _Order:
    """A heap whose stale entries stay until they reach the top, or outnumber the others."""

    def __init__(self, key: Key) -> None:
        self._key = key
        self._heap: list[tuple[Any, ...]] = []  # A key's parts, a ticket and its sequence.
        self._length = 0

    def add(self, sequence: Sequence) -> None:
        self._length += 1
        heapq.heappush(self._heap, (*self._key(sequence), sequence.ticket, sequence))

    def count_removal(self) -> None:
        self._length -= 1
        if len(self._heap) > 2 * self._length:
            self._heap = [entry for entry in self._heap if entry[-2] == entry[-1].ticket]
            heapq.heapify(self._heap)

    def first(self) -> Sequence | None:
        while self._heap:
            sequence: Sequence = self._heap[0][-1]
            if sequence.ticket == self._heap[0][-2]:
                return sequence
            heapq.heappop(self._heap)
        return None


class PrefillQueue:
    """No operation walks the queue. A sequence must not change while it is in the queue."""

    def __init__(self, options: FairnessOptions, max_rows: int, backlog: Backlog) -> None:
        self.policy = options.prefill_policy
        lanes, target = options.max_parallel_prefills, options.decode_refill_target
        self.lanes = min(AUTO_LANES if lanes == "auto" else lanes, max_rows) if lanes else None
        self.refill_target = None
        if self.policy == "decode-aware":
            self.refill_target = target if isinstance(target, int) else self.lanes or 1
        self._key: Key = by_last_service if (self.lanes or 1) > 1 else by_arrival
        if self.policy == "shortest-first":
            self._key = by_remaining
        keys: set[Key] = {by_arrival, self._key}
        if self.policy != "round-robin":
            keys.add(by_due if self.policy == "shortest-first" else by_remaining)
        # For each key, the sequences that wait for a row and those that have one.
        self._orders = {key: (_Order(key), _Order(key)) for key in keys}
        self._backlog = backlog
        self.first_come = keys == {by_arrival}  # Then the default priority waits in the backlog.
        self._length = 0
        self._tickets = self._turns = 0
        self._served = 0
        self._served_as_overdue: set[Sequence] = set()
        self._owed_to_shortest = 0
        self.tokens = 0

    def __len__(self) -> int:
        return self._length + len(self._backlog.arrivals)

    def arrive(self, sequence: Sequence) -> None:
        sequence.due = self._served + PATIENCE * max(sequence.remaining, LEAST_SERVICE)
        self.add_last(sequence)

    def add_last(self, sequence: Sequence) -> None:
        """Add a sequence as the most recently served."""
        sequence.turn = self._turns = self._turns + 1
        self.add(sequence)

    def add(self, sequence: Sequence) -> None:
        sequence.ticket = self._tickets = self._tickets + 1
        self._length += 1
        self.tokens += sequence.remaining
        self._served_as_overdue.discard(sequence)
        for orders in self._orders.values():
            orders[sequence.row >= 0].add(sequence)

    def remove(self, sequence: Sequence) -> None:
        sequence.ticket = 0
        self._length -= 1
        self.tokens -= sequence.remaining
        for orders in self._orders.values():
            orders[sequence.row >= 0].count_removal()

    def take(self, admitting: bool, refilling: bool) -> Sequence | None:
        """The next to serve; unless `admitting`, only among those that have a row."""
        backlog = self._backlog
        sequence = self._choose(admitting, refilling) if self._length else None
        if not sequence:
            return backlog.take() if admitting and backlog.arrivals else None
        if admitting and (first := backlog.first()) and first.rank < sequence.rank:
            return backlog.take()
        self.remove(sequence)
        return sequence

    def charge(self, sequence: Sequence, tokens: int) -> None:
        """Count the service that a chosen sequence got."""
        if self.policy != "shortest-first":
            return
        service = max(tokens, LEAST_SERVICE)
        self._served += service
        overdue = sequence in self._served_as_overdue
        self._served_as_overdue.discard(sequence)
        self._owed_to_shortest = max(self._owed_to_shortest + (service if overdue else -service), 0)

    def foremost(self) -> list[Sequence]:
        """Those at the head of any order: the oldest, and the next to be served."""
        heads = [order.first() for orders in self._orders.values() for order in orders]
        return [sequence for sequence in (*heads, self._backlog.first()) if sequence]

    def _choose(self, admitting: bool, refilling: bool) -> Sequence | None:
        if self.policy == "shortest-first" and not self._owed_to_shortest:
            first_due = self._first(by_due, admitting)
            if first_due and first_due.due < self._served:
                self._served_as_overdue.add(first_due)
                return first_due
        return self._first(by_remaining if refilling else self._key, admitting)

    def _first(self, key: Key, admitting: bool) -> Sequence | None:
        waiting, begun = self._orders[key]
        first = begun.first()
        if admitting and (other := waiting.first()) and not (first and key(first) < key(other)):
            return other
        return first
