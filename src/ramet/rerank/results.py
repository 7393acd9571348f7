"""What a reranker returns, and what it warns of."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(slots=True)
class Hit:
    index: int
    """The document's place in the list that was given."""
    score: float
    """Higher is better. It still orders documents whose `relevance` has rounded to 0 or 1."""
    relevance: float
    """From 0 to 1, and never lower for a higher score."""


class Ranking(list[Hit]):
    """The best `top_k` hits of one query, best first. Equal scores keep the given order."""

    rest: list[Hit]
    """The hits below `top_k`. A sorting method has not settled their order."""
    prompt_tokens: int
    """The tokens in all of this query's prompts, whether computed or cached."""

    def __init__(self, hits: Sequence[Hit], top_k: int, prompt_tokens: int) -> None:
        super().__init__(hits[:top_k])
        self.rest = list(hits[top_k:])
        self.prompt_tokens = prompt_tokens


class RerankWarning(UserWarning):
    """The order is likely to be poor, as when the model does not answer in the form asked for."""
