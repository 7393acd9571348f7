"""Reranks a first-stage run from files. All input is read and checked before a model is needed."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from ramet.api.errors import InvalidInputError
from ramet.rerank.evaluation import evaluate, parse_measures
from ramet.rerank.files.rows import fault
from ramet.rerank.files.texts import read_entries
from ramet.rerank.files.trec import Candidates, Qrels, Scored, read_qrels, read_run
from ramet.rerank.fusion import merge
from ramet.rerank.results import RerankWarning
from ramet.rerank.settings import RunOptions

if TYPE_CHECKING:
    from ramet.llm import LLM
    from ramet.rerank.reranker import Reranker


class Experiment:
    def __init__(
        self, corpus: Path, queries: Path, run: Path, qrels: Path | None, options: RunOptions
    ) -> None:
        if qrels is None and (options.judged_only or options.measures):
            raise InvalidInputError("--judged-only and --measures need --qrels")
        self._options, self._run_path = options, run
        self._measures = parse_measures(options.measures or ["nDCG@10"])
        self._qrels = read_qrels(qrels) if qrels else {}
        candidates = read_run(run)
        if qrels and self._qrels.keys().isdisjoint(candidates):
            raise InvalidInputError(f"{qrels} judges none of the queries in {run}")
        if options.judged_only:
            candidates = {query: c for query, c in candidates.items() if query in self._qrels}
        self.first_stage = {query: listed.best_first() for query, listed in candidates.items()}
        if qrels:  # A measure that cannot take these judgements should fail before the work.
            evaluate(self._measures, self._qrels, self.first_stage)
        self._queries = self._read_queries(queries, candidates)
        self._documents = self._read_documents(corpus, candidates)

    def rerank(self, reranker: "Reranker[LLM]", tick: Callable[[], object]) -> dict[str, Scored]:
        """The new run. `tick` is called as each query is finished."""
        rankings = reranker.rank_many(
            [self._queries[query] for query in self.first_stage],
            [[self._documents[d] for d in self._top(query)] for query in self.first_stage],
            self._options.top_k,
            on_ranked=lambda *_: tick(),
        )
        return {
            query: merge(scored, ranking, self._options.fuse)
            for (query, scored), ranking in zip(self.first_stage.items(), rankings, strict=True)
        }

    def report(self, reranked: Mapping[str, Scored]) -> Iterator[str]:
        """Lines that compare the runs, if there are judgements."""
        if not self._qrels:
            return
        judged = {query: grades for query, grades in self._qrels.items() if query in reranked}
        yield f"judged queries: {len(judged)} of {len(reranked)}"
        yield from self._table(judged, reranked)
        if absent := len(self._qrels) - len(judged):
            yield f"\njudged queries that the run lacks: {absent}"
            yield "counting each as 0, as ir_measures and trec_eval -c do:"
            yield from self._table(self._qrels, reranked)

    def _table(self, qrels: Qrels, reranked: Mapping[str, Scored]) -> Iterator[str]:
        before, after = (evaluate(self._measures, qrels, r) for r in (self.first_stage, reranked))
        width = max(map(len, [*before, "measure"]))
        yield f"{'measure':{width}}  before   after"
        for name in before:
            yield f"{name:{width}}  {before[name]:.4f}  {after[name]:.4f}"

    def _top(self, query: str) -> Iterator[str]:
        return islice(self.first_stage[query], self._options.depth)

    def _read_queries(self, path: Path, candidates: dict[str, Candidates]) -> dict[str, str]:
        texts = {}
        for line, query, text in read_entries(path, candidates):
            if not text:
                raise fault(path, line, f"query {query!r} is empty")
            texts[query] = text.lower() if self._options.lowercase_queries else text
        for query, listed in candidates.items():
            if query not in texts:
                line = min(listed.lines.values())
                raise fault(self._run_path, line, f"query {query!r} is not in {path}")
        if all(text.isupper() for text in texts.values()):
            advice = "the queries are in capitals, which models read badly: try --lowercase-queries"
            warnings.warn(advice, RerankWarning, stacklevel=1)
        return texts

    def _read_documents(self, path: Path, candidates: dict[str, Candidates]) -> dict[str, str]:
        shown = {document for query in candidates for document in self._top(query)}
        unseen = {document for listed in candidates.values() for document in listed.lines}
        texts = {}
        for _, document, text in read_entries(path, unseen):
            unseen.remove(document)
            if document in shown:
                texts[document] = text
        if unseen:
            line, document = min(
                (listed.lines[document], document)
                for listed in candidates.values()
                for document in listed.lines
                if document in unseen
            )
            others = f" (nor are {len(unseen) - 1} others)" if len(unseen) > 1 else ""
            raise fault(self._run_path, line, f"document {document!r} is not in {path}{others}")
        return texts
