"""What a front door and the step loop exchange. All of it can cross a process boundary."""

from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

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


@dataclass(slots=True)
class StepInput:
    requests: list[EngineRequest] = field(default_factory=list)
    aborts: list[int] = field(default_factory=list)  # Ids that have ended already are ignored.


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


@dataclass(slots=True)
class StepOutput:
    """Read `scores` first, then `tokens` in order: nothing follows a request's ending."""

    scores: Scores | None = None
    tokens: list[Tokens] = field(default_factory=list)
