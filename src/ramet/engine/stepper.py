"""Takes a scheduler and a runner through their steps, one planned while another runs."""

import time

from ramet.api.messages import EngineRequest, Finish, Ints
from ramet.engine.event_log import EventLog
from ramet.engine.grammars import Grammars
from ramet.runner.core import Runner
from ramet.runner.readout import PendingResult
from ramet.scheduler.core import Scheduler
from ramet.scheduler.plan import Plan, TokenMasks
from ramet.speculation.speculator import Proposal, Speculator

# A step is planned this long before the one in flight should end, and this share of it sooner.
PLANNING_SECONDS = 0.002
PREDICTION_MARGIN = 0.12


class Stepper:
    """Each call settles one step at most."""

    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        grammars: Grammars,
        speculator: Speculator | None,
        log: EventLog | None,
        overlap: bool,
    ) -> None:
        self._scheduler, self._runner, self._overlap = scheduler, runner, overlap
        self._grammars, self._speculator, self._log = grammars, speculator, log
        self._in_flight: tuple[Plan, PendingResult] | None = None
        self._in_flight_since: float | None = None  # Known if the host saw the step before it end.

    @property
    def in_flight(self) -> bool:
        return self._in_flight is not None

    def step(self) -> None:
        """Launch a step, and settle it or, with overlap, the one before it."""
        speculator, proposal, drafts = self._speculator, None, None
        if speculator:
            if self.in_flight and speculator.needs_result:
                return self.settle_in_flight()
            proposal = speculator.propose()
            drafts = proposal.verified() if proposal else None
            if self.in_flight:
                if drafts:
                    return self.settle_in_flight()
                proposal = None
            elif drafts and self._scheduler.has_output:
                # A pause may have settled a step, whose scores this one's would replace.
                return None
        started, plan = time.perf_counter(), self._scheduler.plan(drafts)
        if plan is None:
            return self.settle_in_flight()
        launched = self._runner.forward(plan)
        pending = self._runner.sample(plan, launched, self._masks(plan))
        if speculator:
            speculator.launched(plan)
            proposal = proposal and proposal.as_planned(plan)
        if self._log:
            self._log.planned(plan, proposal)
        if proposal and plan.draws.draft_tokens:
            self._settle_drafts(plan, pending, proposal, started)
        elif self._overlap:
            due, self._in_flight = self._in_flight, (plan, pending)
            if due:
                self._settle(*due)
        else:
            self._settle(plan, pending)
        return None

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

    def _masks(self, plan: Plan) -> TokenMasks | None:
        """While the device runs this step's model, collect the last step's tokens for grammars."""
        if not self._scheduler.rows.constrained[plan.draws.rows].any():
            return None
        self.settle_in_flight()
        masks, failed = self._grammars.masks(plan.draws, self._scheduler.rows)
        for request_id in failed:
            self._scheduler.end(request_id, Finish.BAD_GRAMMAR)
        return masks

    def _settle_drafts(
        self, plan: Plan, pending: PendingResult, proposal: Proposal, started: float
    ) -> None:
        assert self._speculator
        clock = self._scheduler.compute.clock
        accepted = self._settle(plan, pending)
        assert accepted is not None
        idle = time.perf_counter() - started - (self._scheduler.compute.clock - clock)
        self._speculator.learn(proposal, accepted, idle)

    def _settle(self, plan: Plan, pending: PendingResult) -> Ints | None:
        on_time = not pending.ready()
        result = pending.wait()
        self._in_flight_since = time.perf_counter() if on_time else None
        self._runner.check_ranks()
        return self._scheduler.settle(plan, result)
