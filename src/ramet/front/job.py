"""A job is one call's requests, and its result as that comes together."""

from abc import ABC, abstractmethod

from ramet.api.errors import EngineError, RametError
from ramet.api.messages import EngineRequest, Finish, Scores, Tokens


class Job[Result](ABC):
    """Runs once. A `Collector` numbers its requests, and calls it with their places in the list."""

    def __init__(self, requests: list[EngineRequest]) -> None:
        self.requests = requests
        self.first_id = 0  # Of its requests, once they are numbered.
        self.unfinished = len(requests)
        self.error: RametError | None = None

    @property
    def done(self) -> bool:
        return self.unfinished == 0

    @property
    def has_news(self) -> bool:
        """Whether whoever waits for this job has something to read."""
        return self.done

    def result(self) -> Result:
        """For a job that is done. Raises the error that ended it, if one did."""
        if self.error is not None:
            raise self.error
        return self._result()

    @abstractmethod
    def _result(self) -> Result: ...

    @abstractmethod
    def add_scores(self, index: int, scores: Scores, span: slice) -> None: ...

    def add_tokens(self, index: int, tokens: Tokens, span: slice, finish: int, cached: int) -> bool:
        """Whether the request has ended. That may be before the engine knows."""
        return finish != Finish.RUNNING

    def abort(self, index: int) -> None:
        """Ends a request without waiting for the engine."""
        self.error = self.error or EngineError("the request was aborted")
