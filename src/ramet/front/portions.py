"""Cuts a large call of texts into portions, so that most are tokenised while the device runs."""

import threading
from collections.abc import Callable
from itertools import chain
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
        self,
        portions: list[Any],
        build: Callable[[Any], Job[Result]],
        waiting: Callable[[], int],  # The engine's requests that have not begun.
        abort: Callable[[Job[Result]], None],
    ) -> None:
        self._portions, self._build, self._waiting, self._abort = portions, build, waiting, abort
        first = build(portions[0])  # Checks all that the portions have in common.
        self.requests = len(first.requests) // len(portions[0]) * sum(map(len, portions))
        self._started: list[Job[Result]] = []
        self._built: SimpleQueue[Job[Result] | Exception] = SimpleQueue()
        self._built.put(first)
        self._unbuilt = portions[1:]
        self._error: Exception | None = None
        # A plain thread, since an executor refuses work once the main thread has ended.
        self._builder = threading.Thread(target=self._build_all, name="ramet-intake")

    def __call__(self, idle: bool) -> list[Job[Result]] | None:
        started = self._started
        if len(started) == len(self._portions):
            return None
        if started and self._waiting() >= len(started[-1].requests):
            return []
        following = next((job.error for job in started if job.error), None) or self._built.get()
        if isinstance(following, Exception):
            self._error = following
            for job in started:
                self._abort(job)
            return None
        started.append(following)
        return [following]

    def results(self) -> list[Result]:
        if isinstance(self._error, InvalidInputError):  # A text gave no ids, or unknown ones.
            self._build([*chain.from_iterable(self._portions)])  # Names the prompt's true place.
        if self._error:
            raise self._error
        return [job.result() for job in self._started]

    def __enter__(self) -> Self:
        self._builder.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._unbuilt.clear()
        self._builder.join()

    def _build_all(self) -> None:
        try:
            for portion in self._unbuilt:
                self._built.put(self._build(portion))
        except Exception as error:
            self._built.put(error)


def _must_fit(text: Any, context: int) -> bool:
    if type(text) is not str:
        return False
    size = len(text)
    if not text.isascii():
        plain = len(text.encode("ascii", "ignore"))
        try:
            size = plain + NORMALISED_GROWTH * (len(text.encode()) - plain)
        except UnicodeEncodeError:
            return False
    return 0 < size < context - SPECIAL_TOKENS
