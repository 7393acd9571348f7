"""What a front door and the step loop exchange. All of it can cross a process boundary."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from enum import IntEnum
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ramet.api.errors import RametError
from ramet.api.sampling import SamplingParams

Ints = NDArray[np.integer]
Floats = NDArray[np.floating]

MAX_LABELS = 4096  # Label tokens in one request. The memory plan counts on it.


@dataclass(frozen=True, slots=True)
class EngineLimits:
    """What a front door checks requests against. The engine trusts what it is sent."""

    vocab_size: int
    max_model_len: int  # Prompt and output together. Never above `kv_cache_tokens`.
    kv_cache_tokens: int
    max_logprobs: int
    eos_token_ids: tuple[int, ...]
    max_draft_tokens: int = 0
    classes: int = 0  # Of a classifier, whose labels they are. It cannot predict tokens.


@dataclass(slots=True)
class EngineRequest:
    """One sequence. It generates if it has `params`, and otherwise only scores its prompt.

    Scores are of one kind: `label_token_ids` after the prompt, or the prompt's own tokens from
    `score_from` on.
    """

    request_id: int  # Unique in an engine's life.
    prompt: Ints  # int32, never written to, so that samples can share it.
    params: SamplingParams | None = None
    sample_index: int = 0  # Which of `params.n` this is.
    stream: bool = False  # Report tokens in every step, not only at the end.
    priority: int = 0  # Lower runs first.
    cache_salt: str | None = None
    label_token_ids: Ints | None = None
    score_from: int | None = None  # At least 1, and below the prompt's length.
    score_alternatives: int = 0  # The likeliest tokens to return beside each prompt score.

    @property
    def prefill_length(self) -> int:
        """A prompt that is only scored needs nothing from its last token."""
        return len(self.prompt) - (self.params is None and self.label_token_ids is None)


def distinct_params(requests: Sequence[EngineRequest]) -> tuple[list[SamplingParams], Ints]:
    """Most requests share theirs. Returns each object once, and each request's index among them."""
    given = [request.params for request in requests if request.params is not None]
    distinct = dict(zip(map(id, given), given, strict=True))
    places = dict(zip(distinct, range(len(distinct)), strict=True))
    return [*distinct.values()], np.array([places[id(params)] for params in given], np.int64)


_after_prompt = attrgetter(*(each.name for each in fields(EngineRequest)[2:]))


@dataclass(slots=True)
class StepInput:
    requests: list[EngineRequest] = field(default_factory=list)
    aborts: list[int] = field(default_factory=list)  # Ids that have ended already are ignored.

    def __getstate__(self) -> tuple[Any, ...]:
        """Pickling an array costs more than all else in a short request, so prompts go as one."""
        distinct = {id(request.prompt): request.prompt for request in self.requests}
        bounds = pairwise(accumulate(map(len, distinct.values()), initial=0))
        spans = dict(zip(distinct, bounds, strict=True))
        rows = [(r.request_id, spans[id(r.prompt)], _after_prompt(r)) for r in self.requests]
        return b"".join(map(np.ndarray.tobytes, distinct.values())), rows, self.aborts

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        data, rows, self.aborts = state
        ids = np.frombuffer(data, np.int32)
        self.requests = [EngineRequest(key, ids[slice(*span)], *rest) for key, span, rest in rows]


class Finish(IntEnum):
    RUNNING = 0
    STOP = 1  # The last token is an end-of-sequence or stop token.
    LENGTH = 2  # Also the end of a request that only scores.
    ABORT = 3
    NOT_FINITE = 4  # The model's logits overflowed; the request's results are void.
    NO_WEIGHTS = 5  # The weights are half-updated or were discarded; the request is refused.
    BAD_GRAMMAR = 6  # Its grammar did not compile, or became too complex to follow.


@dataclass(slots=True)
class Alternatives:
    """The likeliest tokens at some positions, best first; as many as anyone asked for."""

    token_ids: Ints  # [positions, k]
    logprobs: Floats  # [positions, k]

    def at(self, positions: Ints) -> "Alternatives":
        return Alternatives(self.token_ids[positions], self.logprobs[positions])

    def best(self, positions: slice, count: int) -> "Alternatives":
        return Alternatives(self.token_ids[positions, :count], self.logprobs[positions, :count])


@dataclass(slots=True)
class Scores:
    """Label scores, or the next prompt scores in order. Request i owns the next counts[i]."""

    request_ids: Ints  # [requests]
    counts: Ints  # [requests]
    logits: Floats  # [scores]
    logprobs: Floats  # [scores]
    alternatives: Alternatives | None  # [scores, k]
    # [scores]: each one's index among its request's. After a weight update they start again.
    places: Ints


@dataclass(slots=True)
class Tokens:
    """Tokens not reported before, and endings. Request i owns the next counts[i], maybe none."""

    request_ids: Ints  # [requests]
    counts: Ints  # [requests]
    finishes: Ints  # [requests] of Finish. Every request ends exactly once.
    cached_tokens: Ints  # [requests]: prompt tokens that it did not have to compute.
    token_ids: Ints  # [tokens]
    logprobs: Floats  # [tokens]
    alternatives: Alternatives | None  # [tokens, k]
    weight_version: str = "0"  # Of the weights that made these tokens.

    @property
    def running(self) -> int:
        return len(self.finishes) - int(np.count_nonzero(self.finishes))


@dataclass(slots=True)
class StepOutput:
    """Read `failures`, `scores`, then `tokens` in order: nothing follows a request's ending."""

    scores: Scores | None = None
    tokens: list[Tokens] = field(default_factory=list)
    failures: dict[int, RametError] = field(default_factory=dict)  # Each runs on until aborted.
