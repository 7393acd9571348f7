"""The front door of reranking."""

import asyncio
import inspect
from collections.abc import Callable, Coroutine, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, cast, overload

from pydantic import NonNegativeInt, PositiveInt

from ramet.api.settings import Settings
from ramet.front import checks
from ramet.front.job import Job
from ramet.rerank.drivers import run_async, run_blocking
from ramet.rerank.methods import choose_judge, choose_sort
from ramet.rerank.results import Ranking
from ramet.rerank.rounds import Rounds
from ramet.rerank.search import Question, cut_documents, read_searches
from ramet.rerank.settings import Method, RerankSettings
from ramet.rerank.trained import choose_recipe

if TYPE_CHECKING:
    from ramet.async_llm import AsyncLLM
    from ramet.llm import LLM

OnRanked = Callable[[int, Ranking], object]


class _CallOptions(Settings):
    top_k: NonNegativeInt | None
    max_tokens_per_doc: PositiveInt | None
    priority: int
    cache_salt: str | None


class Reranker[Door: LLM | AsyncLLM]:
    """Orders documents by their relevance to a query. Over `AsyncLLM`, its calls are awaited.

    `settings` are the fields of `RerankSettings`. Calls may overlap, from threads or tasks.
    """

    def __init__(self, llm: Door, method: Method = "yes_no", **settings: Any) -> None:
        self.llm = llm
        self.settings = RerankSettings(method=method, **settings)
        recipe = choose_recipe(self.settings, llm.folder, llm.intake.tokenizer)
        self.trained: str | None = recipe.name if recipe else None
        """The trained reranker whose prompt and score are in use, if any."""
        self._judge = choose_judge(self.settings, recipe, llm.intake, llm.folder)
        self._awaited = inspect.iscoroutinefunction(llm.run)
        self._sort = choose_sort(self.settings)

    @overload
    def rank(
        self: "Reranker[LLM]",
        query: str,
        documents: Iterable[str],
        top_k: int | None = None,
        max_tokens_per_doc: int | None = None,
        priority: int = 0,
        cache_salt: str | None = None,
    ) -> Ranking: ...

    @overload
    def rank(
        self: "Reranker[AsyncLLM]",
        query: str,
        documents: Iterable[str],
        top_k: int | None = None,
        max_tokens_per_doc: int | None = None,
        priority: int = 0,
        cache_salt: str | None = None,
    ) -> Coroutine[Any, Any, Ranking]: ...

    def rank(
        self,
        query: str,
        documents: Iterable[str],
        top_k: int | None = None,
        max_tokens_per_doc: int | None = None,
        priority: int = 0,
        cache_salt: str | None = None,
    ) -> Any:
        """The best `top_k` documents, or all, best first. Sorting methods work less for fewer."""
        options = top_k, max_tokens_per_doc, priority, cache_salt
        rank = partial(cast(Any, self).rank_many, [query], [documents], *options)
        return _await_only(rank) if self._awaited else rank()[0]

    @overload
    def rank_many(
        self: "Reranker[LLM]",
        queries: Iterable[str],
        documents: Iterable[Iterable[str]],
        top_k: int | None = None,
        max_tokens_per_doc: int | None = None,
        priority: int = 0,
        cache_salt: str | None = None,
        on_ranked: OnRanked | None = None,
    ) -> list[Ranking]: ...

    @overload
    def rank_many(
        self: "Reranker[AsyncLLM]",
        queries: Iterable[str],
        documents: Iterable[Iterable[str]],
        top_k: int | None = None,
        max_tokens_per_doc: int | None = None,
        priority: int = 0,
        cache_salt: str | None = None,
        on_ranked: OnRanked | None = None,
    ) -> Coroutine[Any, Any, list[Ranking]]: ...

    def rank_many(
        self,
        queries: Iterable[str],
        documents: Iterable[Iterable[str]],
        top_k: int | None = None,
        max_tokens_per_doc: int | None = None,
        priority: int = 0,
        cache_salt: str | None = None,
        on_ranked: OnRanked | None = None,
    ) -> Any:
        """`rank` for each query and its own list of documents, all in shared batches.

        `on_ranked` is called with a query's place and its ranking as soon as that is known.
        """
        options = _CallOptions(
            top_k=top_k,
            max_tokens_per_doc=(
                self.settings.max_tokens_per_doc
                if max_tokens_per_doc is None
                else max_tokens_per_doc
            ),
            priority=priority,
            cache_salt=cache_salt,
        )
        prepare = partial(self._prepare, queries, documents, options, on_ranked)
        if self._awaited:
            return self._rank_async(prepare)
        rounds = prepare()
        run_blocking(cast("LLM", self.llm), rounds)
        return rounds.rankings()

    async def _rank_async(self, prepare: Callable[[], Rounds]) -> list[Ranking]:
        rounds = await asyncio.to_thread(prepare)
        await run_async(cast("AsyncLLM", self.llm), rounds)
        return rounds.rankings()

    def _prepare(
        self, queries: Any, documents: Any, options: _CallOptions, on_ranked: OnRanked | None
    ) -> Rounds:
        checks.read_priorities(options.priority, 1)
        checks.check_cache_salt(options.cache_salt)
        context = self.llm.limits.max_model_len
        searches = read_searches(queries, documents, options.max_tokens_per_doc or context)
        ask = partial(self._ask, options)
        # A query that cannot fit should be refused now, and not after hours of work on the others.
        for search in searches[1:]:
            if search.documents and len(search.query) > context // 8:
                shown = min(len(search.documents), self.settings.documents_per_prompt)
                ask([Question(search, tuple(range(shown)))])
        return Rounds(searches, self._sort, options.top_k, ask, self._judge.read, on_ranked)

    def _ask(self, options: _CallOptions, questions: Sequence[Question]) -> Job[Any]:
        if max_tokens := options.max_tokens_per_doc:
            cut_documents(self.llm.intake.tokenizer, questions, max_tokens)
        return self._judge.ask(questions, options.priority, options.cache_salt)


async def _await_only(rank: Callable[[], Coroutine[Any, Any, list[Ranking]]]) -> Ranking:
    return (await rank())[0]
