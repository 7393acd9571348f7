"""What one server's requests share."""

import time
from dataclasses import dataclass, field

from ramet.protocol.errors import ApiError
from ramet.protocol.wire import WorkRequest
from ramet.server.backend import Backend
from ramet.server.metrics import Metrics
from ramet.server.options import ServerOptions


@dataclass(slots=True, eq=False)
class Visit:
    """One HTTP request, from its first byte to its reply's last."""

    request_id: str
    arrival: float = field(default_factory=time.perf_counter)
    sequences: int = 0  # Its places in the queue.
    status: int = 0  # Of its reply, once that has begun.


class Service:
    """Only the event loop changes it, except for `loaded` and `draining`."""

    def __init__(self, options: ServerOptions) -> None:
        self.options = options
        self.metrics = Metrics()
        self.started = int(time.time())
        self.loaded: Backend | None = None
        self.draining = False
        self.visits: set[Visit] = set()
        self.queue_length = 0

    @property
    def backend(self) -> Backend:
        if self.loaded is None:
            raise ApiError(503, "the model is still loading", code="loading")
        return self.loaded

    def check_ready(self) -> None:
        if self.draining:
            raise ApiError(503, "the server is shutting down", code="draining")
        self.backend.llm.check_open()

    def admit(self, request: WorkRequest, visit: Visit) -> Backend:
        """Gives a request its places in the queue, until `leave`, before any work is done on it."""
        request.check(self.backend.served)
        wanted, most = request.sequences, self.options.max_queue_length
        if wanted > most:
            message = f"{wanted} sequences in one request are above the limit of {most}"
            raise ApiError(400, f"{message} (max_queue_length)")
        if self.queue_length + wanted > most:
            message = f"the queue has no room for {wanted} more of {most} sequences"
            raise ApiError(429, f"{message} (max_queue_length); try again", code="queue_full")
        visit.sequences = wanted
        self.queue_length += wanted
        return self.backend

    def leave(self, visit: Visit) -> None:
        self.visits.discard(visit)
        self.queue_length -= visit.sequences
