"""The blocking front door. Its step loop runs in the caller's thread."""

import sys
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from ramet.api.chat import ChatOptions
from ramet.api.errors import EngineError, InvalidInputError
from ramet.api.fairness import FairnessStatus, PrefillShare
from ramet.api.lifecycle import Lifecycle, MemoryTag, PauseMode
from ramet.api.messages import EngineLimits
from ramet.api.results import LabelScores, RequestOutput
from ramet.api.sampling import SamplingParams
from ramet.api.stats import Stats
from ramet.api.transfer import LinkInfo, Manifest
from ramet.engine.core import Engine
from ramet.engine.weight_sources import WeightSource
from ramet.front.collector import Collector
from ramet.front.door import FrontDoor
from ramet.front.garbage import fewer_full_collections
from ramet.front.intake import Conversations, LabelsOrIds, Params, Priority
from ramet.front.job import Job
from ramet.front.portions import PortionFeed, cut_into_portions
from ramet.front.prompts import Prompts

Feed = Callable[[bool], Sequence[Job[Any]] | None]
"""Called before each step, with whether every job so far is done: only then should it block.
Returns the jobs to start now, maybe none, or None once there will be no more."""


class _ProgressBar(tqdm):
    monitor_interval = 0  # Otherwise tqdm leaves a thread behind, even when it is disabled.


class LLM(FrontDoor):
    """Generates and scores in batches. Calls from several threads take turns.

    In every call a lower `priority` runs first, and only requests with the same `cache_salt`
    share prefixes. `use_tqdm` shows progress on a terminal or in a notebook. While the engine is
    paused, asleep or being updated, a call that would have to wait raises `EngineError`.
    """

    def _start(self) -> tuple[EngineLimits, Path]:
        self._lock = threading.RLock()
        self._collector = Collector()
        self._running = self._interrupted = False
        engine = Engine(self.options, self._rank_launcher)
        self._engine: Engine | None = engine
        return engine.limits, engine.folder

    @fewer_full_collections()
    def generate(
        self,
        prompts: Prompts,
        sampling_params: Params | None = None,
        *,
        use_tqdm: bool = True,
        priority: Priority = 0,
        cache_salt: str | None = None,
    ) -> list[RequestOutput]:
        """Continues each prompt, given as text or token ids. Results are in the prompts' order."""
        params = self._or_defaults(sampling_params)
        alike = isinstance(params, SamplingParams) and isinstance(priority, int)
        parts = self._in_portions(
            cut_into_portions(prompts, self.limits.max_model_len) if alike else [prompts],
            lambda some: self.intake.generate(some, params, priority, cache_salt),
            use_tqdm,
        )
        return list(chain.from_iterable(parts))

    @fewer_full_collections()
    def chat(
        self,
        messages: Conversations,
        sampling_params: Params | None = None,
        *,
        use_tqdm: bool = True,
        priority: Priority = 0,
        cache_salt: str | None = None,
        **chat_options: Any,
    ) -> list[RequestOutput]:
        """Answers one conversation or several. `chat_options` are the fields of `ChatOptions`."""
        params, options = self._or_defaults(sampling_params), ChatOptions(**chat_options)
        job = self.intake.chat(messages, params, options, priority, cache_salt)
        return self._finish(job, use_tqdm)

    @fewer_full_collections()
    def score_labels(
        self,
        prompts: Prompts,
        label_token_ids: LabelsOrIds,
        *,
        use_tqdm: bool = True,
        priority: Priority = 0,
        cache_salt: str | None = None,
    ) -> LabelScores:
        """Each label's exact logit and log-probability as the token after each prompt.

        A label is a token id, a word or a list of spellings, whose probabilities are summed.
        """
        alike = isinstance(priority, int) and not isinstance(label_token_ids, Iterator)
        parts = self._in_portions(
            cut_into_portions(prompts, self.limits.max_model_len) if alike else [prompts],
            lambda some: self.intake.score_labels(some, label_token_ids, priority, cache_salt),
            use_tqdm,
        )
        return LabelScores(
            np.concatenate([part.logprobs for part in parts]),
            np.concatenate([part.logits for part in parts]),
        )

    @fewer_full_collections()
    def score_continuations(
        self,
        prompts: Prompts,
        continuations: Prompts,
        *,
        use_tqdm: bool = True,
        priority: Priority = 0,
        cache_salt: str | None = None,
    ) -> list[NDArray[np.float32]]:
        """The log-probabilities of each continuation's tokens, after its prompt."""
        job = self.intake.score_continuations(prompts, continuations, priority, cache_salt)
        return self._finish(job, use_tqdm)

    @fewer_full_collections()
    def run(self, feed: Feed, *, use_tqdm: bool = False) -> None:
        """Runs the jobs that `feed` brings, built with `self.intake`, until all are done."""
        self._run(feed, use_tqdm)

    def reset_prefix_cache(self, reset_running_requests: bool = False) -> None:
        """Later requests reuse nothing that was computed before. Running ones may recompute too."""
        with self._turn() as engine:
            engine.reset_prefix_cache(reset_running_requests)

    def update_weights(self, weights: WeightSource, version: str | None = None) -> str:
        """Replaces some or all weights in place. Returns their version, by default a count.

        `weights` is a checkpoint folder, or a mapping or any iterable of Hugging Face names and
        tensors. If it fails, the engine has its old weights or refuses requests until it has been
        given all weights.
        """
        with self._update_turn(first=True, last=True) as engine:
            return engine.update_weights(weights, version)

    def begin_weight_update(self) -> None:
        """Starts an update in parts. An unfinished one is dropped, and its caller then refused."""
        with self._update_turn(first=True) as engine:
            engine.begin_update()

    def load_weights(self, weights: WeightSource) -> None:
        """One part of the update. Its tensors may be overwritten as soon as this returns."""
        with self._update_turn() as engine:
            engine.load_weights(weights)

    def finish_weight_update(self, version: str | None = None) -> str:
        with self._update_turn(last=True) as engine:
            return engine.finish_update(version)

    def abandon_weight_update(self) -> None:
        """Ends the update under way, as if it had failed, unless it took over from the caller."""
        with self._turn() as engine:
            if self.update_owners.abandoning():
                engine.abandon_update()

    def connect_trainer(self, **init_info: Any) -> str:
        """Joins a `WeightSender`, with the fields of `LinkInfo`. Returns "nccl" or "gloo"."""
        with self._turn() as engine:
            return engine.connect_trainer(LinkInfo(**init_info))

    def receive_weights(self, **update_info: Any) -> None:
        """`load_weights` from that sender, with the fields of `Manifest`."""
        with self._update_turn() as engine:
            try:
                manifest = Manifest(**update_info)
            except InvalidInputError:
                engine.abandon_update()
                raise
            engine.receive_weights(manifest)

    def pause(self, mode: PauseMode = "keep") -> None:
        """Running requests are frozen ("keep"), ended ("abort") or first finished ("wait")."""
        with self._turn() as engine:
            engine.pause(mode)
            while engine.busy:
                self._collector.receive(engine.step(self._collector.take_input()))

    def resume(self) -> None:
        with self._turn() as engine:
            engine.resume()

    def sleep(self, level: int = 1) -> None:
        """Frees the cache and the weights: to the host at level 1, and for good at level 2."""
        with self._turn() as engine:
            engine.sleep(level)

    def wake_up(self, tags: Collection[MemoryTag] | None = None) -> None:
        """Takes back "weights", "kv_cache" or by default both. Waking fully lifts a pause."""
        with self._turn() as engine:
            engine.wake_up(tags)

    def is_sleeping(self) -> bool:
        return bool(self.lifecycle().asleep)

    def lifecycle(self) -> Lifecycle:
        with self._turn() as engine:
            return engine.lifecycle()

    def stats(self) -> Stats:
        with self._turn() as engine:
            return engine.stats()

    def prefill_fairness(self) -> FairnessStatus:
        """How prefill shares the device with decoding now."""
        with self._turn() as engine:
            return engine.prefill_fairness()

    def set_prefill_fairness(
        self,
        prefill_compute_share: float | str | None = None,
        prefill_compute_half_life: float | str | None = None,
    ) -> FairnessStatus:
        """Replaces both settings at once, between steps. With neither, sharing is off."""
        share = PrefillShare().replace(
            prefill_compute_share=prefill_compute_share,
            prefill_compute_half_life=prefill_compute_half_life,
        )
        with self._turn() as engine:
            return engine.set_prefill_fairness(share)

    def close(self) -> None:
        """Frees the model and its cache. Closing again does nothing."""
        with self._lock:
            engine, self._engine = self._engine, None
            if engine is not None:
                engine.close()

    def _finish[Result](self, job: Job[Result], use_tqdm: bool) -> Result:
        batches = iter([[job]])
        self._run(lambda idle: next(batches, None), use_tqdm)
        return job.result()

    def _in_portions[Result](
        self, portions: list[Any], build: Callable[[Any], Job[Result]], use_tqdm: bool
    ) -> list[Result]:
        if len(portions) == 1:
            return [self._finish(build(portions[0]), use_tqdm)]
        abort = partial(self._collector.abort, error=EngineError("another portion has failed"))
        with PortionFeed(portions, build, lambda: self.stats().waiting_requests, abort) as feed:
            self._run(feed, use_tqdm, feed.requests)
        return feed.results()

    def _run(self, feed: Feed, use_tqdm: bool, expected_requests: int = 0) -> None:
        with self._turn() as engine, _progress_bar(use_tqdm, expected_requests) as bar:
            if self._running:
                raise EngineError("a feed cannot start another run; it can return more jobs")
            _refuse_to_wait(engine)
            try:
                self._running = self._interrupted = True
                self._loop(engine, feed, bar)
                self._interrupted = False
            finally:
                self._running = False
                self._recover(engine)

    def _loop(self, engine: Engine, feed: Feed, bar: tqdm) -> None:
        collector, feeding, started = self._collector, True, 0
        while feeding or engine.busy or collector.unfinished or collector.has_input:
            if feeding:
                jobs = feed(collector.unfinished == 0)
                feeding = jobs is not None
                for job in jobs or ():
                    collector.add(job)
                    started += len(job.requests)
                    bar.total = max(bar.total, started)
                    bar.refresh()
            if engine.busy or collector.has_input:
                collector.receive(engine.step(collector.take_input()))
                if not bar.disable:
                    bar.update(started - collector.unfinished - bar.n)
            elif collector.unfinished:  # The feed has left the engine paused.
                _refuse_to_wait(engine)

    @contextmanager
    def _turn(self) -> Iterator[Engine]:
        with self._lock:
            if self._engine is None:
                raise EngineError("the engine is closed")
            self._recover(self._engine)  # A second Ctrl-C may have cut the last recovery short.
            yield self._engine

    @contextmanager
    def _update_turn(self, *, first: bool = False, last: bool = False) -> Iterator[Engine]:
        with self._turn() as engine, self.update_owners.call(first=first, last=last):
            yield engine

    def _recover(self, engine: Engine) -> None:
        if self._interrupted and not self._running:
            self._collector.drop_all(EngineError("the run was interrupted"))
            engine.recover()
            self._interrupted = False


def _refuse_to_wait(engine: Engine) -> None:
    if reason := engine.lifecycle().hold_reason:
        raise EngineError(reason)


def _progress_bar(wanted: bool, total: int) -> tqdm:
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return _ProgressBar(
        total=total, unit="seq", leave=False, miniters=0, disable=not (wanted and watched)
    )
