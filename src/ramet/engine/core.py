"""One engine: a scheduler and a runner, a step at a time."""

import time

from ramet.api.errors import EngineError
from ramet.api.fairness import FairnessStatus, PrefillShare
from ramet.api.messages import EngineRequest, StepInput, StepOutput
from ramet.api.options import EngineOptions
from ramet.api.stats import Stats
from ramet.engine.warm_up import calibration_rounds, warm_up_rounds
from ramet.models.checkpoint import locate, weight_files
from ramet.models.spec import read_spec
from ramet.runner.core import Runner
from ramet.runner.readout import PendingResult
from ramet.scheduler.compute_share import ComputeShare
from ramet.scheduler.core import Scheduler
from ramet.scheduler.plan import Plan


# A step is planned this long before the one in flight should end, and this share of it sooner.
PLANNING_SECONDS = 0.002
PREDICTION_MARGIN = 0.12


class Engine:
    """To be called from one thread at a time."""

    _scheduler: Scheduler
    _in_flight: tuple[Plan, PendingResult] | None
    _in_flight_since: float | None  # Known only if the host saw the step before it end.

    def __init__(self, options: EngineOptions) -> None:
        self._options = options
        # The config comes first, so that a model that cannot run is not downloaded.
        spec = read_spec(locate(options.model, options.revision, weights=False))
        self.folder = locate(options.model, options.revision)
        self._runner = Runner(options, spec, weight_files(self.folder))
        self.limits = self._runner.limits
        overlap = options.async_scheduling
        self._overlap = self._runner.on_gpu if overlap is None else overlap
        self._closed = False
        self._compute = ComputeShare(options)
        self._start_afresh(Stats())
        if self._runner.on_gpu:
            self._warm_up()

    @property
    def busy(self) -> bool:
        return self._scheduler.busy or self._in_flight is not None

    def step(self, message: StepInput) -> StepOutput:
        """Launch a step, and collect it or, with overlap, the one before it."""
        if self._closed:
            raise EngineError("the engine is closed")
        for request in message.requests:
            self._scheduler.add(request)
        for request_id in message.aborts:
            self._scheduler.abort(request_id)
        due = None
        if plan := self._scheduler.plan():
            due = plan, self._runner.sample(plan, self._runner.forward(plan))
        if self._overlap:
            due, self._in_flight = self._in_flight, due
        if due:
            on_time = not due[1].ready()
            result = due[1].wait()
            self._in_flight_since = time.perf_counter() if on_time else None
            self._scheduler.settle(due[0], result)
        return self._scheduler.take_output()

    def seconds_to_spare(self) -> float:
        """How long a caller can wait for further requests, before `step`, at no cost to the device.

        A request that makes the next step gets its first token a whole step sooner.
        """
        if self._in_flight is None or self._in_flight_since is None or not self._compute.share:
            return 0.0
        lasts = (1 - PREDICTION_MARGIN) * self._scheduler.seconds_in_flight() - PLANNING_SECONDS
        return max(self._in_flight_since + lasts - time.perf_counter(), 0.0)

    def recover(self) -> None:
        """After an interrupted step, drop every request and the prefix cache.

        The tree counts on each planned step having run, so nothing in it can be trusted.
        """
        self._runner.drain()
        self._start_afresh(self.stats())

    def reset_prefix_cache(self) -> None:
        self._scheduler.tree.reset()

    def stats(self) -> Stats:
        return self._scheduler.stats()

    def prefill_fairness(self) -> FairnessStatus:
        return self._scheduler.fairness()

    def set_prefill_fairness(self, settings: PrefillShare) -> FairnessStatus:
        self._compute.configure(settings)
        return self.prefill_fairness()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._runner.close()
            self._start_afresh(self.stats())

    def _start_afresh(self, totals: Stats) -> None:
        self._in_flight = self._in_flight_since = None
        self._scheduler = Scheduler(
            self.limits,
            self._runner.tiling,
            max_rows=self._runner.sizes.rows,
            max_step_tokens=self._runner.sizes.step_tokens,
            share_prefixes=self._options.enable_prefix_caching,
            fairness=self._options,
            compute=self._compute,
            totals=totals,
        )

    def _warm_up(self) -> None:
        self._run_in_turn(warm_up_rounds(self.limits.max_model_len))
        self._compute = ComputeShare(self._options)  # Without the compiler's time in it.
        self._start_afresh(Stats())
        if self._options.prefill_compute_share:
            self._run_in_turn(calibration_rounds(self.limits.max_model_len))
            self._start_afresh(Stats())

    def _run_in_turn(self, requests: list[EngineRequest]) -> None:
        for request in requests:
            self.step(StepInput([request]))
            while self.busy:
                self.step(StepInput())
