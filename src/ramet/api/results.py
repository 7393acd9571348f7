"""What the front doors return."""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

FinishReason = Literal["stop", "length", "abort"]
TopLogprobs = dict[int, float]
"""The likeliest token ids at one position and their log-probabilities, best first."""


class VersionRun(NamedTuple):
    """Consecutive tokens that one version of the weights made."""

    version: str
    num_tokens: int


@dataclass(slots=True)
class CompletionOutput:
    """One sample. `token_ids` ends with the token that stopped it, even if `text` does not."""

    index: int
    text: str
    """Continues the prompt, with any leading space. Empty if `detokenize` is off."""
    token_ids: list[int]
    token_logprobs: list[float] | None
    """One for each token, if `logprobs` is set."""
    top_logprobs: list[TopLogprobs] | None
    """One for each token, if `logprobs` is 1 or more."""
    finish_reason: FinishReason | None
    """None only in a delta of a sample that goes on."""
    stop_reason: str | int | None
    """The stop string or stop token that ended it. None for an end-of-sequence token."""
    weight_versions: list[VersionRun] = field(default_factory=list, kw_only=True)
    """Covers `token_ids` in order. More than one if the weights were updated meanwhile."""

    @property
    def cumulative_logprob(self) -> float | None:
        return None if self.token_logprobs is None else math.fsum(self.token_logprobs)


@dataclass(slots=True)
class RequestOutput:
    """A prompt and its samples."""

    prompt: str | None
    """None if the prompt was given as token ids."""
    prompt_token_ids: list[int]
    prompt_logprobs: list[float | None] | None
    """One for each token, if `prompt_logprobs` is set. The first token has none."""
    prompt_top_logprobs: list[TopLogprobs | None] | None
    """The same, if `prompt_logprobs` is 1 or more."""
    num_cached_tokens: int
    """Prompt tokens that another request had computed."""
    outputs: list[CompletionOutput]


@dataclass(slots=True)
class CompletionDelta(CompletionOutput):
    """What a streamed sample has gained since its last delta.

    In a job with several prompts, `index` counts on through the samples of each in turn.
    """

    request: RequestOutput | None
    """The prompt's whole result, in that prompt's last delta only."""


@dataclass(slots=True)
class LabelScores:
    """Each label token's score as the next token after each prompt."""

    logprobs: NDArray[np.float32]  # [prompts, labels], normalised over the whole vocabulary
    logits: NDArray[np.float32]  # [prompts, labels]
