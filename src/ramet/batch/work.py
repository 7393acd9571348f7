"""A row on its way through the stages."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from ramet.api.errors import InvalidInputError, RametError
from ramet.api.sampling import SamplingParams

Row = dict[str, Any]


@dataclass(slots=True)
class Ask:
    """What a plain row wants. It has one of `prompt`, `messages` and `values`."""

    params: SamplingParams
    prompt: str | list[int] | None = None  # Token ids, once it is tokenised.
    messages: list[Row] | None = None
    values: dict[str, str] | None = None  # For the template.


@dataclass(slots=True)
class Call:
    """A line of an OpenAI Batch file."""

    url: str
    body: Row


@dataclass(slots=True)
class Work:
    """Ends with an answer or an error. Stages pass over one that has ended."""

    index: int
    row: Row
    request: Ask | Call | None = None
    answer: Row | None = None  # The output columns, or a call's response, for `write_json`.
    error: str | None = None
    error_code: str = "invalid_request"

    @property
    def ended(self) -> bool:
        return self.answer is not None or self.error is not None

    def fail(self, cause: Exception, stage: str = "") -> None:
        text = str(cause) if isinstance(cause, RametError) else f"{type(cause).__name__}: {cause}"
        # A message may quote input that is not valid Unicode.
        self.error = (f"{stage}: {text}" if stage else text).encode(errors="replace").decode()
        general = "invalid_request" if isinstance(cause, InvalidInputError) else "failed"
        self.error_code = getattr(cause, "code", None) or general
        self.answer = None


Report = Callable[[list[Work]], None]
"""Told of rows as they end, once each."""


def for_each(works: Iterable[Work], step: Callable[[Work], None], stage: str = "") -> None:
    """Whatever a step raises is the fault of its row alone."""
    for work in works:
        if not work.ended:
            try:
                step(work)
            except Exception as error:
                work.fail(error, stage)
