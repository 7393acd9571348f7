"""Cuts a large call of texts into portions, so that most are tokenised while the device runs."""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, Self

from ramet.api.errors import InvalidInputError
from ramet.front.job import Job

# In characters. The first is about a GPU's step, and later ones fill a step despite much sharing.
FIRST_PORTION, LARGEST_PORTION = 2**16, 2**18
SPECIAL_TOKENS = 8  # More than a tokenizer adds to a text.
NORMALISED_GROWTH = 3  # The most by which Unicode's NFC and NFD lengthen a text's bytes.


def cut_into_portions(prompts: Any, context: int) -> list[Any]:
    """Left whole unless all are texts that must fit, as a refusal comes before any work starts."""
    if type(prompts) is not list or not all(_must_fit(text, context) for text in prompts):
        return [prompts]
    portions: list[list[str]] = [[]]
    room = size = FIRST_PORTION
    for text in prompts:
        if room <= 0:
            portions.append([])
            room = size = min(2 * size, LARGEST_PORTION)
        portions[-1].append(text)
        room -= len(text)
    return portions


class PortionFeed[Result]:
    """Gives the engine each portion's job in the same step, however long it took to build.

    Batches, and so their rounding, are then the same in every run.
    """

    def __init__(
        self, portions: list[Any], build: Callable[[Any], Job[Result]], waiting: Callable[[], int]
    ) -> None:
        """`waiting` counts the engine's requests that have not begun."""
        self._portions, self._waiting = portions, waiting
        self._first = build(portions[0])  # Checks all that the portions have in common.
        self.requests = len(self._first.requests) // len(portions[0]) * sum(map(len, portions))
        self.jobs: list[Job[Result]] = []
        self._built: SimpleQueue[Job[Result] | Exception] = SimpleQueue()
        self._unbuilt = portions[1:]
        # A plain thread, since an executor refuses work once the main thread has ended.
        self._builder = threading.Thread(target=self._build_all, args=[build], name="ramet-intake")

    def __call__(self, idle: bool) -> list[Job[Result]] | None:
        if not self.jobs:
            self.jobs.append(self._first)
        elif len(self.jobs) == len(self._portions):
            return None
        elif self._waiting() >= len(self.jobs[-1].requests):
            return []
        elif any(job.error for job in self.jobs):
            return None
        else:
            self.jobs.append(self._next())
        return self.jobs[-1:]

    def __enter__(self) -> Self:
        self._builder.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._unbuilt.clear()
        self._builder.join()

    def _build_all(self, build: Callable[[Any], Job[Result]]) -> None:
        try:
            for portion in self._unbuilt:
                self._built.put(build(portion))
        except Exception as error:
            self._built.put(error)

    def _next(self) -> Job[Result]:
        built = self._built.get()
        if isinstance(built, InvalidInputError):  # An odd tokenizer: no tokens, or unknown ones.
            before = sum(map(len, self._portions[: len(self.jobs)]))
            raise InvalidInputError(f"counting from prompt {before}, {built}")
        if isinstance(built, Exception):
            raise built
        return built


def _must_fit(text: Any, context: int) -> bool:
    if type(text) is not str:
        return False
    try:
        size = len(text) if text.isascii() else NORMALISED_GROWTH * len(text.encode())
    except UnicodeEncodeError:
        return False
    return 0 < size < context - SPECIAL_TOKENS
