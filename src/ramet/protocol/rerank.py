"""`/v2/rerank` as Cohere has it, and `/v1/rerank` as Cohere, Jina and vLLM have it."""

from typing import Annotated, Any

from pydantic import NonNegativeInt, PositiveInt

from ramet.api.errors import InvalidInputError
from ramet.api.settings import expecting
from ramet.front.checks import check_text_lengths
from ramet.protocol.served import ServedModel
from ramet.protocol.wire import Json, Many, Wire, WorkRequest
from ramet.rerank.results import Ranking
from ramet.text.tokenizer import check_unicode


class Document(Wire):
    text: str


class RerankRequest(WorkRequest):
    query: str
    documents: Annotated[
        Many[str | Document], expecting('a list of strings or of objects {"text": ...} alone')
    ]
    top_n: NonNegativeInt = 0
    """Return only this many of the best. 0 returns all."""

    max_tokens_per_doc: PositiveInt | None = None
    """Default: a document is cut only as far as the context requires."""

    return_documents: bool | None = None
    """Default: on for `/v1/rerank`, and off for `/v2/rerank`."""

    @property
    def sequences(self) -> int:
        return len(self.documents)

    @property
    def texts(self) -> list[str]:
        return [each if isinstance(each, str) else each.text for each in self.documents]

    def check(self, served: ServedModel) -> None:
        super().check(served)
        served.check_documents(len(self.documents), "documents")

    def check_query(self, served: ServedModel) -> None:
        """Tokenises it on its own, so that one that cannot fit is not copied for every document."""
        encode, limits = served.intake.tokenizer.encode, served.intake.limits
        check_unicode(self.query, "the query")
        check_text_lengths([self.query], encode, limits)
        if (tokens := len(encode([self.query])[0])) > limits.max_model_len:
            raise InvalidInputError(
                f"the query is too long: it has {tokens} tokens, "
                f"and the context holds {limits.max_model_len} (max_model_len)"
            )

    def rank_arguments(self) -> dict[str, Any]:
        """For `Reranker.rank`."""
        return {
            "query": self.query,
            "documents": self.texts,
            "top_k": self.top_n or None,
            "max_tokens_per_doc": self.max_tokens_per_doc,
            "priority": self.priority,
            "cache_salt": self.cache_salt,
        }

    def reply(self, served: ServedModel, request_id: str, ranking: Ranking, version: int) -> Json:
        results: list[Json] = [
            {"index": hit.index, "relevance_score": hit.relevance} for hit in ranking
        ]
        if version == 1 if self.return_documents is None else self.return_documents:
            texts = self.texts
            for result in results:
                result["document"] = {"text": texts[result["index"]]}
        tokens = ranking.prompt_tokens
        return {
            "id": f"rerank-{request_id}",
            "model": served.name,
            "results": results,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
            "meta": {"api_version": {"version": str(version)}, "tokens": {"input_tokens": tokens}},
        }
