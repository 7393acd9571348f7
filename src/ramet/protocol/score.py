"""`/v1/score`, as SGLang has it."""

from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, model_validator

from ramet.api.settings import expecting
from ramet.front.scoring import LabelJob
from ramet.protocol.limits import MAX_LABEL_IDS
from ramet.protocol.served import ServedModel
from ramet.protocol.wire import Json, Many, TokenIds, WorkRequest
from ramet.rerank.labels import distribution, sigmoid


class ScoreRequest(WorkRequest):
    """Each item is joined to the query, as it is, and the labels are read as the next token."""

    query: Annotated[str | TokenIds, expecting("a string or a list of token ids")] = ""
    items: Annotated[
        str | Many[str] | Many[TokenIds],
        expecting("a string, a list of strings or a list of lists of token ids"),
    ]
    label_token_ids: Annotated[TokenIds, Field(min_length=1, max_length=MAX_LABEL_IDS)]
    apply_softmax: bool = False
    """Make each item's probabilities sum to 1. Otherwise they are out of the whole vocabulary."""

    item_first: bool = False

    @model_validator(mode="after")
    def _check_same_form(self) -> Self:
        if self.query and self._items and type(self._items[0]) is not type(self.query):
            raise ValueError("query and items must both be text, or both be token ids")
        return self

    @property
    def _items(self) -> list[Any]:
        return [self.items] if isinstance(self.items, str) else self.items

    @property
    def sequences(self) -> int:
        return len(self._items)

    def check(self, served: ServedModel) -> None:
        super().check(served)
        served.check_documents(self.sequences, "items")

    def prepare(self, served: ServedModel) -> LabelJob:
        intake, prompts = served.intake, self._items
        if query := self.query:
            # On its own first, so that a query that cannot fit is not copied for every item.
            intake.score_labels([query], self.label_token_ids)
            prompts = [item + query if self.item_first else query + item for item in prompts]
        return intake.score_labels(prompts, self.label_token_ids, self.priority, self.cache_salt)

    def reply(self, served: ServedModel, request_id: str, job: LabelJob) -> Json:
        found = job.result()
        scores = distribution(found) if self.apply_softmax else np.exp(found.logprobs, dtype=float)
        if served.intake.limits.classes == 1:  # A softmax over one class would always be 1.
            scores = sigmoid(found.logits.astype(float))
        tokens = sum(len(request.prompt) for request in job.requests)
        return {
            "id": f"score-{request_id}",
            "object": "scoring",
            "model": served.name,
            "scores": scores.tolist(),
            "usage": {"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens},
        }
