"""Requests that are served in the order of their arrival, and whose turn is still to come."""

from collections import OrderedDict
from typing import Any

from ramet.api.messages import EngineRequest
from ramet.scheduler.sequence import Sequence, new_sequence


class Backlog:
    """Each becomes a sequence only when it leaves, so that a large job's first step starts soon."""

    def __init__(self, sequences: dict[int, Sequence]) -> None:
        self._sequences = sequences
        self.arrivals: OrderedDict[int, tuple[EngineRequest, int, float, Any]] = OrderedDict()
        self.tokens = 0

    def add(self, request: EngineRequest, number: int, clock: float, constraint: Any) -> None:
        self.arrivals[request.request_id] = request, number, clock, constraint
        self.tokens += request.prefill_length

    def take(self, request_id: int | None = None) -> Sequence:
        """By default the first. Enters it among the `sequences`."""
        arrivals = self.arrivals
        arrival = arrivals.popitem(False)[1] if request_id is None else arrivals.pop(request_id)
        sequence = self._sequences[arrival[0].request_id] = new_sequence(*arrival)
        self.tokens -= sequence.remaining
        return sequence

    def first(self) -> Sequence | None:
        """A likeness of it, which leaves it where it is."""
        return new_sequence(*next(iter(self.arrivals.values()))) if self.arrivals else None
