"""Writes the likeliest tokens as JSON, straight from a step's arrays.

A job can have millions of them, and an object for each would take longer than the model does.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from ramet.api.messages import Alternatives, Floats, Ints


class _Writer(ABC):
    """Spells each token once, as the text between the last log-probability and its own."""

    _opening: bytes
    _between: bytes
    _closing: bytes

    def __init__(self, vocab_size: int) -> None:
        self._spellings = np.empty(vocab_size, object)
        self._known = np.zeros(vocab_size, bool)

    @abstractmethod
    def _spell(self, token_id: int) -> bytes: ...

    def _learn(self, token_ids: Ints) -> None:
        if not (known := self._known.take(token_ids)).all():
            new = token_ids[~known]
            self._spellings[new] = [self._between + self._spell(id_) for id_ in new.tolist()]
            self._known[new] = True

    def _write(self, token_ids: Ints, logprobs: Floats, kept: NDArray[np.bool_]) -> list[bytes]:
        """One JSON value for each position. All three are [positions, k], and none is left bare."""
        spellings = self._spellings.take(token_ids[kept]).tolist()
        seam, skipped = self._closing + b"\n" + self._opening, len(self._between)
        for first in accumulate(kept.sum(1).tolist()[:-1], initial=0):
            spellings[first] = seam + spellings[first][skipped:]
        numbers = orjson.dumps(logprobs[kept].astype(float), option=orjson.OPT_SERIALIZE_NUMPY)
        blanks = b"%b" + numbers[1:-1].replace(b",", b"%b") + self._closing
        return (blanks % tuple(spellings)).split(b"\n")[1:]


class ListWriter(_Writer):
    """A position is a list of objects, each with `fields` of its token and then `logprob`."""

    _opening, _between, _closing = b"[", b"},", b"}]"

    def __init__(self, vocab_size: int, fields: Callable[[int], dict[str, Any]]) -> None:
        super().__init__(vocab_size)
        self._fields = fields

    def __call__(self, token_ids: Ints, logprobs: Floats, likeliest: Alternatives) -> list[bytes]:
        kept = _not_ruled_out(likeliest.logprobs)
        self._learn(likeliest.token_ids[kept])
        return self._write(likeliest.token_ids, likeliest.logprobs, kept)

    def _spell(self, token_id: int) -> bytes:
        return orjson.dumps(self._fields(token_id))[:-1] + b',"logprob":'


class MapWriter(_Writer):
    """A position maps names to log-probabilities, and ends with its own token if that is missing.

    Of tokens with the same name, the likeliest counts.
    """

    _opening, _between, _closing = b"{", b",", b"}"

    def __init__(self, vocab_size: int, name: Callable[[int], str]) -> None:
        super().__init__(vocab_size)
        self._name = name
        self._first_named: dict[str, int] = {}
        self._namesakes = np.zeros(vocab_size, np.int64)  # The first token seen with each's name.

    def __call__(self, token_ids: Ints, logprobs: Floats, likeliest: Alternatives) -> list[bytes]:
        ids = np.concatenate([likeliest.token_ids, token_ids[:, None]], axis=1)
        values = np.concatenate([likeliest.logprobs, logprobs[:, None]], axis=1)
        kept, width = _not_ruled_out(values), ids.shape[1]
        self._learn(ids[kept])
        # Sorted by name and then by column, a name's later columns follow its first.
        marks = np.where(kept, self._namesakes.take(ids, mode="clip"), -1) * width
        marks += np.arange(width)
        marks.sort()
        names = marks // width
        rows, places = np.nonzero(names[:, 1:] == names[:, :-1])
        kept[rows, marks[rows, places + 1] % width] = False
        return self._write(ids, values, kept)

    def _spell(self, token_id: int) -> bytes:
        name = self._name(token_id)
        self._namesakes[token_id] = self._first_named.setdefault(name, token_id)
        return orjson.dumps(name) + b":"


def _not_ruled_out(logprobs: Floats) -> NDArray[np.bool_]:
    """By a filter, which always leaves the likeliest."""
    kept = logprobs > -np.inf
    kept[:, 0] = True
    return kept
