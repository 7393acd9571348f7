"""One engine: its steps, and the pauses, sleeps and weight updates between them."""

from collections.abc import Collection, Iterable
from contextlib import closing
from pathlib import Path
from typing import Any, get_args

from ramet.api.errors import EngineError, InvalidInputError
from ramet.api.fairness import FairnessStatus, PrefillShare
from ramet.api.lifecycle import Lifecycle, MemoryTag, PauseMode
from ramet.api.messages import EngineRequest, Finish, StepInput, StepOutput
from ramet.api.options import EngineOptions
from ramet.api.stats import Stats
from ramet.api.transfer import LinkInfo, Manifest
from ramet.engine.event_log import EventLog
from ramet.engine.grammars import Grammars
from ramet.engine.stepper import Stepper
from ramet.engine.trainer_link import TrainerLink
from ramet.engine.warm_up import calibration_rounds, warm_up_rounds
from ramet.engine.weight_sources import Checkpoint, WeightSource, normalise
from ramet.models.checkpoint import locate
from ramet.models.spec import read_spec
from ramet.runner.core import Runner
from ramet.runner.parallel import LocalRanks, ParallelRunner, RankLauncher
from ramet.scheduler.compute_share import ComputeShare
from ramet.scheduler.core import Scheduler
from ramet.speculation.speculator import Speculator

MEMORY_TAGS: tuple[MemoryTag, ...] = get_args(MemoryTag)


class Engine:
    """To be called from one thread at a time."""

    _scheduler: Scheduler
    _stepper: Stepper

    def __init__(self, options: EngineOptions, launcher: RankLauncher | None = None) -> None:
        self._options = options
        self._log = EventLog(Path(options.event_log), options) if options.event_log else None
        # The config comes first, so that a model that cannot run is not downloaded.
        self._spec = read_spec(locate(options.model, options.revision, weights=False), options)
        self.folder = locate(options.model, options.revision)
        if options.tensor_parallel_size > 1:
            self._runner: Runner = ParallelRunner(options, self.folder, launcher or LocalRanks())
        else:
            self._runner = Runner(options, self.folder)
        self.limits, self.device = self._runner.limits, self._runner.device
        self._closed = self._paused = self._draining = self._updating = False
        self._asleep: set[MemoryTag] = set()
        self._held: dict[int, EngineRequest] = {}  # Arrived while earlier requests drain.
        self._updates, self._version = 0, "0"
        self._failure = ""  # Why the last update ended unfinished, if it did.
        self._trainer: TrainerLink | None = None
        self._compute = ComputeShare(options)
        self._grammars = Grammars(self._runner.tokenizer_folder, self.limits)
        self._start_afresh(Stats())
        if self.device.type == "cuda":
            try:
                self._warm_up()
            except BaseException:
                self.close()
                raise

    @property
    def busy(self) -> bool:
        """Whether a step has anything to do or to report."""
        runnable = (self._scheduler.busy and not self._frozen) or self._grammars.pending
        return runnable or self._stepper.in_flight or self._scheduler.has_output or self._drain_ends

    def step(self, message: StepInput) -> StepOutput:
        if self._closed:
            raise EngineError("the engine is closed")
        if self._draining:
            self._held.update((request.request_id, request) for request in message.requests)
        elif message.requests:
            self._take(message.requests)
        for request_id in message.aborts:
            held = [self._held.pop(request_id)] if request_id in self._held else []
            for request in held + self._grammars.withdraw(request_id):
                self._scheduler.add(request)
            self._scheduler.end(request_id, Finish.ABORT)
        if self._grammars.pending:
            self._take_compiled()
        if not self._frozen:
            if self._runner.weights_are_whole:
                self._stepper.step()
            else:
                self._end_all(Finish.NO_WEIGHTS)
        if self._log and not self._unfinished:
            self._log.flush()
        if self._drain_ends:
            self._stop_draining()
        return self._scheduler.take_output()

    def seconds_to_spare(self) -> float:
        """How long a caller can wait for further requests, before `step`, at no cost to the device.

        A request that makes the next step gets its first token a whole step sooner.
        """
        return self._stepper.seconds_to_spare() if self._compute.share else 0.0

    def recover(self) -> None:
        """After an interrupted step, drop every request and the prefix cache.

        The tree counts on each planned step having run, so nothing in it can be trusted.
        """
        self._runner.drain()
        self._held.clear()
        self._grammars.withdraw()
        self._start_afresh(self.stats())

    def reset_prefix_cache(self, reset_running_requests: bool = False) -> None:
        self._scheduler.tree.reset()
        if reset_running_requests:
            self._stepper.settle_in_flight()
            self._scheduler.preempt_all()

    def check_ranks(self) -> None:
        """Raises if a tensor-parallel rank has died, which no later call can mend."""
        self._runner.check_ranks()

    def stats(self) -> Stats:
        return self._scheduler.stats()

    def prefill_fairness(self) -> FairnessStatus:
        return self._scheduler.fairness()

    def set_prefill_fairness(self, settings: PrefillShare) -> FairnessStatus:
        self._compute.configure(settings)
        return self.prefill_fairness()

    def lifecycle(self) -> Lifecycle:
        asleep = tuple(tag for tag in MEMORY_TAGS if tag in self._asleep)
        whole = self._runner.weights_are_whole
        return Lifecycle(self._paused, self._draining, asleep, self._updating, whole, self._version)

    def pause(self, mode: PauseMode = "keep") -> None:
        """From now on new requests wait. With "wait", earlier ones run on while `draining`."""
        _check_choice("mode", mode, get_args(PauseMode))
        if mode == "wait":
            self._draining = self._draining or not (self._paused or self._asleep)
        else:
            self._stepper.settle_in_flight()
            self._stop_draining()
            if mode == "abort":
                self._end_all(Finish.ABORT)
        self._paused = True

    def resume(self) -> None:
        self._stop_draining()
        self._paused = False

    def sleep(self, level: int = 1) -> None:
        """Free the cache and the weights: to the host at level 1, for good at level 2."""
        _check_choice("level", level, (1, 2))
        self.reset_prefix_cache(reset_running_requests=True)
        awake = [tag for tag in MEMORY_TAGS if tag not in self._asleep]
        self._asleep.update(awake)
        self.abandon_update("the engine was put to sleep")
        self._runner.sleep(awake, keep_weights=level == 1)

    def wake_up(self, tags: Collection[MemoryTag] | None = None) -> None:
        """No tags means all. Waking the last of them also lifts a pause."""
        tags = [tags] if isinstance(tags, str) else tags or MEMORY_TAGS  # type: ignore[list-item]
        for tag in tags:
            _check_choice("tags", tag, MEMORY_TAGS)
        for tag in sorted(self._asleep.intersection(tags), reverse=True):
            self._runner.wake_up(tag)
            self._asleep.remove(tag)
            if not self._asleep:
                self.resume()

    def begin_update(self) -> None:
        """Nothing runs until the update has ended. Requests then recompute their KV."""
        if "weights" in self._asleep:
            raise EngineError('the weights are asleep; call wake_up(["weights"]) before an update')
        self.reset_prefix_cache(reset_running_requests=True)
        self._scheduler.restart_scores()
        self._runner.begin_update()
        self._updating, self._failure = True, ""

    def load_weights(self, weights: WeightSource) -> None:
        """Part of an update. A failure ends it; after any write, a whole one must follow."""
        self._check_updating()
        try:
            source = normalise(weights)
            pairs: Any = source
            if isinstance(source, Path):
                pairs = Checkpoint(source, self._spec, self._options)
            if isinstance(pairs, list | Checkpoint):  # Then a fault need cost nothing.
                for name, tensor in pairs:
                    self._runner.check_weight(name, tensor)
            for name, tensor in pairs:
                self._runner.write_weight(name, tensor)
                del tensor  # Before a generator makes the next.
            self._runner.await_writes()
        except BaseException as error:
            self.abandon_update(f"a part raised {type(error).__name__}")
            raise

    def connect_trainer(self, info: LinkInfo) -> str:
        """Replaces any earlier link. Returns "nccl" or "gloo"."""
        self._disconnect_trainer()
        self._trainer = TrainerLink(info, self.device)
        return self._trainer.backend

    def receive_weights(self, manifest: Manifest) -> None:
        """`load_weights`, from the trainer's broadcasts."""
        if self._trainer is None:
            self.abandon_update()
            raise EngineError("no trainer is connected: call init_weight_transfer_engine first")
        with closing(self._trainer.receive(manifest, self._runner.check_weight)) as pairs:
            self.load_weights(pairs)

    def abandon_update(self, cause: str = "it was abandoned, or a call was refused") -> None:
        if self._updating:
            self._updating, self._failure = False, cause

    def finish_update(self, version: str | None = None) -> str:
        self._check_updating()
        self._updating = False
        self._runner.finish_update()
        self._updates += 1
        self._version = str(self._updates if version is None else version)
        self._scheduler.rows.weight_version = self._version
        return self._version

    def update_weights(self, weights: WeightSource, version: str | None = None) -> str:
        source = normalise(weights)
        self.begin_update()
        self.load_weights(source)
        return self.finish_update(version)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._disconnect_trainer()
            self._runner.close()
            self._grammars.close()
            if self._log:
                self._log.close()
            self._start_afresh(self.stats())

    @property
    def _frozen(self) -> bool:
        return bool(self._asleep) or self._updating or (self._paused and not self._draining)

    @property
    def _drain_ends(self) -> bool:
        """A drain outlasts an update, after which its requests run on, but not a sleep."""
        return self._draining and (bool(self._asleep) or not self._unfinished)

    def _disconnect_trainer(self) -> None:
        trainer, self._trainer = self._trainer, None
        if trainer is not None:
            trainer.close()

    @property
    def _unfinished(self) -> bool:
        return self._scheduler.busy or self._stepper.in_flight or self._grammars.pending

    def _take(self, requests: Iterable[EngineRequest]) -> None:
        structured = []
        for request in requests:
            if request.params and request.params.structured_outputs:
                structured.append(request)
            else:
                self._scheduler.add(request)
        if structured:
            self._grammars.submit(structured)

    def _take_compiled(self) -> None:
        idle = self._frozen or not self._scheduler.busy
        for request, constraint in self._grammars.take_compiled(0.005 if idle else 0.0):
            self._scheduler.add(request, constraint)
            if constraint is None:
                self._scheduler.end(request.request_id, Finish.BAD_GRAMMAR)

    def _end_all(self, reason: Finish) -> None:
        for request in self._grammars.withdraw():
            self._scheduler.add(request)
        self._scheduler.end_all(reason)

    def _check_updating(self) -> None:
        if not self._updating:
            cause = f" (the last one ended because {self._failure})" if self._failure else ""
            raise EngineError(
                f"no weight update is under way: none was begun, or it has failed{cause}"
            )

    def _stop_draining(self) -> None:
        self._draining = False
        self._take(self._held.values())
        self._held.clear()

    def _start_afresh(self, totals: Stats, warming_up: bool = False) -> None:
        options, runner = self._options, self._runner
        self._scheduler = Scheduler(
            self.limits,
            runner.tiling,
            max_rows=runner.sizes.rows,
            max_step_tokens=runner.sizes.step_tokens,
            share_prefixes=options.enable_prefix_caching,
            fairness=options,
            compute=self._compute,
            totals=totals,
        )
        self._scheduler.rows.weight_version = self._version
        config, overlap = options.speculative_config, options.async_scheduling
        overlap = self.device.type == "cuda" if overlap is None else overlap
        speculator, log = None, None if warming_up else self._log
        if config and not warming_up:
            speculator = Speculator(config, self._scheduler, runner.head, overlap)
        self._stepper = Stepper(self._scheduler, runner, self._grammars, speculator, log, overlap)

    def _warm_up(self) -> None:
        options, length = self._options, self.limits.max_model_len
        self._start_afresh(Stats(), warming_up=True)
        self._stepper.run_in_turn(warm_up_rounds(length))
        self._compute = ComputeShare(options)  # Without the compiler's time in it.
        if options.prefill_compute_share or options.speculative_config:
            self._start_afresh(Stats(), warming_up=True)
            self._stepper.run_in_turn(calibration_rounds(length))
        self._start_afresh(Stats())


def _check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise InvalidInputError(f"{name}={value!r}: must be one of {', '.join(map(repr, choices))}")
