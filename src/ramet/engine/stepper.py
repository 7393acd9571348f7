"""Takes a scheduler and a runner through their steps, one planned while another runs."""

import time

from ramet.api.messages import EngineRequest
from ramet.runner.core import Runner
from ramet.runner.readout import PendingResult
from ramet.scheduler.core import Scheduler
from ramet.scheduler.plan import Plan

# A step is planned this long before the one in flight should end, and this share of it sooner.
PLANNING_SECONDS = 0.002
PREDICTION_MARGIN = 0.12


class Stepper:
    def __init__(self, scheduler: Scheduler, runner: Runner, overlap: bool) -> None:
        self._scheduler, self._runner, self._overlap = scheduler, runner, overlap
        self._in_flight: tuple[Plan, PendingResult] | None = None
        self._in_flight_since: float | None = None  # Known if the host saw the step before it end.

    @property
    def in_flight(self) -> bool:
        return self._in_flight is not None

    def step(self) -> None:
        """Launch a step, and settle it or, with overlap, the one before it."""
        due = None
        if plan := self._scheduler.plan():
            due = plan, self._runner.sample(plan, self._runner.forward(plan))
        if self._overlap:
            due, self._in_flight = self._in_flight, due
        if due:
            self._settle(*due)

    def settle_in_flight(self) -> None:
        due, self._in_flight = self._in_flight, None
        if due:
            self._settle(*due)

    def run_in_turn(self, requests: list[EngineRequest]) -> None:
        """Run each request alone, and drop the results."""
        for request in requests:
            self._scheduler.add(request)
            while self._scheduler.busy or self.in_flight:
                self.step()
                self._scheduler.take_output()

    def seconds_to_spare(self) -> float:
        if self._in_flight is None or self._in_flight_since is None:
            return 0.0
        lasts = (1 - PREDICTION_MARGIN) * self._scheduler.seconds_in_flight() - PLANNING_SECONDS
        return max(self._in_flight_since + lasts - time.perf_counter(), 0.0)

    def _settle(self, plan: Plan, pending: PendingResult) -> None:
        on_time = not pending.ready()
        result = pending.wait()
        self._in_flight_since = time.perf_counter() if on_time else None
        self._runner.check_ranks()
        self._scheduler.settle(plan, result)
