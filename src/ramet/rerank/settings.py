"""A reranker's settings. Python, the commands and the reference page all read this declaration."""

import string
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from ramet.api.settings import Settings
from ramet.rerank.wording import WORDINGS, check_template

Method = Literal["yes_no", "rating", "query_likelihood", "pairwise", "setwise", "first", "listwise"]
Text = Annotated[str, Field(min_length=1)]
Spellings = Annotated[tuple[Text, ...], Field(min_length=1)]

_METHODS_OF_SETTING = {
    "document_template": ("setwise", "first", "listwise"),
    "yes_spellings": ("yes_no", "pairwise"),
    "no_spellings": ("yes_no", "pairwise"),
    "max_rating": ("rating",),
    "target_ratings": ("rating",),
    "letters": ("setwise", "first"),
    "pairwise_sort": ("pairwise",),
    "num_children": ("setwise",),
    "window": ("first", "listwise"),
    "step": ("first", "listwise"),
}


class RerankSettings(Settings):
    method: Method = "yes_no"
    """How documents are judged."""

    trained: Literal["auto", "none", "qwen3-reranker", "mxbai-rerank-v2"] = "auto"
    """The trained reranker whose prompt and score to use. auto: the one that the model's name or
    files show it to be, if any."""

    instruction: Text | None = None
    """What the model is asked to judge. Default: relevance to a search query."""

    template: Text | None = None
    """The user's turn, with placeholders such as `{instruction}`, `{query}` and `{document}`.
    Default: the method's own."""

    document_template: Text | None = None
    """One entry of `{documents}`, for setwise, first and listwise. Default: `[{label}]
    {document}`."""

    system_prompt: Text | None = None
    """The system turn. Default: whatever the chat template puts there."""

    reply_start: str | None = None
    """Text that the model's reply is begun with. Default: `[` for setwise, first and listwise."""

    use_chat_template: bool | None = None
    """Wrap the prompt in the model's chat template. Default: if it has one."""

    max_tokens_per_doc: PositiveInt | None = None
    """Cut each document to this many tokens. Default: only as far as the context requires."""

    yes_spellings: Spellings | None = None
    """The exact spellings that count as yes, for yes_no and pairwise. Default: yes, Yes and YES,
    with and without a leading space."""

    no_spellings: Spellings | None = None
    """The same for no."""

    max_rating: Annotated[int, Field(ge=1, le=100)] = 5
    """Ratings go from 0 to this. Each must be one token."""

    target_ratings: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)] | None = None
    """Rank by the share of these ratings. Default: by the expected rating."""

    letters: Annotated[str, Field(pattern=r"^\S+$")] | None = None
    """The characters that name documents, for setwise and first. Default: A to Z."""

    pairwise_sort: Literal["heap", "bubble", "all_pairs"] = "heap"
    """How pairwise chooses the pairs to compare."""

    num_children: PositiveInt = 3
    """The children of a node in setwise's heap. A prompt shows a node and its children."""

    window: Annotated[int, Field(ge=2)] = 20
    """The documents in one prompt, for first and listwise."""

    step: PositiveInt | None = None
    """How far the window moves up; less than `window`. Default: half the window."""

    @property
    def documents_per_prompt(self) -> int:
        sizes = {"pairwise": 2, "setwise": self.num_children + 1}
        return (sizes | dict.fromkeys(("first", "listwise"), self.window)).get(self.method, 1)

    @property
    def document_names(self) -> list[str]:
        """What a prompt that lists documents calls them."""
        if self.method == "listwise":
            return [str(number + 1) for number in range(self.window)]
        return list(self.letters or string.ascii_uppercase)[: self.documents_per_prompt]

    def changed(self) -> list[str]:
        """The names of the settings that are not at their defaults."""
        fields = type(self).model_fields
        return [name for name, field in fields.items() if getattr(self, name) != field.default]

    @model_validator(mode="after")
    def _check_for_method(self) -> Self:
        for name in self.changed():
            if self.method not in (methods := _METHODS_OF_SETTING.get(name, (self.method,))):
                raise ValueError(f"{name} is for {' and '.join(methods)}, not for {self.method}")
        if self.step is not None and self.step >= self.window:
            raise ValueError(
                f"step={self.step} must be less than window={self.window}: "
                "a document can only rise through windows that overlap"
            )
        return self

    @model_validator(mode="after")
    def _check_labels(self) -> Self:
        if self.target_ratings and not {*self.target_ratings} < {*range(self.max_rating + 1)}:
            raise ValueError(f"target_ratings must be some but not all of 0 to {self.max_rating}")
        if (letters := len({*self.document_names})) < self.documents_per_prompt:
            raise ValueError(
                f"a prompt shows {self.documents_per_prompt} documents, "
                f"but letters has only {letters} different ones to name them"
            )
        return self

    @model_validator(mode="after")
    def _check_templates(self) -> Self:
        if self.template is not None:
            wording = WORDINGS[self.method]
            required, optional = [*wording.required], [*wording.optional]
            (required if self.instruction else optional).append("instruction")
            check_template("template", self.template, required, optional)
        if self.document_template is not None:
            check_template("document_template", self.document_template, ("label", "document"))
        return self


class RunOptions(Settings):
    depth: PositiveInt = 100
    """The hits of each query to rerank. Those below follow in their first-stage order."""

    top_k: PositiveInt = 10
    """The places that a sorting method must settle. Scoring methods order the whole depth."""

    fuse: Annotated[float, Field(ge=0, le=1e6)] = 0.0
    """Rank by the model's z-scores plus this multiple of the first stage's. 1 weighs them alike."""

    lowercase_queries: bool = False
    """Lower-case the queries, for collections that keep them in capitals."""

    judged_only: bool = False
    """Rerank and write only the queries that `--qrels` judges."""

    measures: Annotated[tuple[Text, ...], Field(min_length=1)] | None = None
    """What to compute with `--qrels`, as ir-measures names it: `AP(rel=2)`. Default: `nDCG@10`."""

    tag: Annotated[str, Field(pattern=r"^\S+$")] = "ramet"
    """The last column of the written run."""
