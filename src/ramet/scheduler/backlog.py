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

    def take(self, request_id: int) -> Sequence:
        """Enters it among the `sequences`."""
        sequence = self._sequences[request_id] = new_sequence(*self.arrivals.pop(request_id))
        self.tokens -= sequence.remaining
        return sequence

    def take_first(self) -> Sequence | None:
        return self.take(next(iter(self.arrivals))) if self.arrivals else None
