"""Carries jobs' requests to the step loop, and each step's output back to its jobs."""

from typing import Any

from ramet.api.errors import EngineError, InvalidInputError, RametError
from ramet.api.messages import Finish, StepInput, StepOutput, Tokens
from ramet.api.ragged import run_spans
from ramet.front.job import Job

_FAILURES: dict[int, str] = {
    Finish.BAD_GRAMMAR: (
        "structured_outputs failed: the grammar is too complex or allows no token, "
        "or the model has no tokenizer.json that llguidance can read"
    ),
    Finish.NOT_FINITE: (
        "the model's logits are not finite: its activations overflowed, or its weights are "
        "damaged; use dtype='bfloat16' or dtype='float32' in place of float16"
    ),
    Finish.NO_WEIGHTS: (
        "the engine has no whole set of weights, since sleep(2) discarded them or an update "
        "failed partway; call update_weights with every weight"
    ),
}


class Collector:
    """For one thread at a time. Ignores whatever arrives for a request that has ended here."""

    def __init__(self) -> None:
        self._jobs: dict[int, Job[Any]] = {}  # By unfinished request.
        self._next_id = 0
        self._input = StepInput()

    @property
    def unfinished(self) -> int:
        return len(self._jobs)

    @property
    def has_input(self) -> bool:
        return bool(self._input.requests or self._input.aborts)

    def take_input(self) -> StepInput:
        """The requests and aborts that the engine has not been sent yet."""
        taken, self._input = self._input, StepInput()
        return taken

    def add(self, job: Job[Any]) -> None:
        ids = range(self._next_id, self._next_id + len(job.requests))
        job.first_id, self._next_id = ids.start, ids.stop
        for request, request_id in zip(job.requests, ids, strict=True):
            request.request_id = request_id
        self._jobs.update(dict.fromkeys(ids, job))
        self._input.requests += job.requests

    def abort(self, job: Job[Any], error: RametError | None = None) -> None:
        """Ends the job now. With `error` it has no result; without, it keeps what it has."""
        if job.done:
            return
        job.error = error
        for index, request in enumerate(job.requests):
            if self._jobs.pop(request.request_id, None) is not None:
                self._input.aborts.append(request.request_id)
                if error is None:
                    job.abort(index)
        job.unfinished = 0

    def drop_all(self, error: EngineError) -> None:
        """Fails every job, for an engine that has lost its requests."""
        for job in set(self._jobs.values()):
            job.error, job.unfinished = EngineError(*error.args), 0
            job.error.__cause__ = error.__cause__
        self._jobs.clear()
        self._input = StepInput()

    def receive(self, output: StepOutput) -> set[Job[Any]]:
        """Returns the jobs that gained tokens or endings."""
        changed: set[Job[Any]] = set()
        for request_id, error in output.failures.items():
            if (job := self._jobs.get(request_id)) is not None:
                changed.add(job)
                self.abort(job, error)
        if (scores := output.scores) is not None:
            owners = scores.request_ids.tolist()
            for request_id, span in zip(owners, run_spans(scores.counts), strict=True):
                if (job := self._jobs.get(request_id)) is not None:
                    job.add_scores(request_id - job.first_id, scores, span)
        for tokens in output.tokens:
            self._receive_tokens(tokens, changed)
        return changed

    def _receive_tokens(self, tokens: Tokens, changed: set[Job[Any]]) -> None:
        running = int(Finish.RUNNING)
        for request_id, span, finish, cached in zip(
            tokens.request_ids.tolist(),
            run_spans(tokens.counts),
            tokens.finishes.tolist(),
            tokens.cached_tokens.tolist(),
            strict=True,
        ):
            if (job := self._jobs.get(request_id)) is None:
                continue
            changed.add(job)
            if finish in _FAILURES:
                kind = InvalidInputError if finish == Finish.BAD_GRAMMAR else EngineError
                self.abort(job, kind(_FAILURES[finish]))
            elif job.add_tokens(request_id - job.first_id, tokens, span, finish, cached):
                del self._jobs[request_id]
                job.unfinished -= 1
                if finish == running:  # A stop string, which the engine cannot see.
                    self._input.aborts.append(request_id)
