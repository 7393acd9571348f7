"""Measures runs against judgements, with ir-measures."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import ir_measures

from ramet.api.errors import InvalidInputError
from ramet.rerank.files.trec import Qrels, Scored

Figures = dict[str, float]


def parse_measures(texts: Iterable[str]) -> list[Any]:
    """Each text holds one or more, apart by spaces or commas."""
    measures = []
    for name in re.findall(r"(?:\([^)]*\)|[^\s,])+", " ".join(texts)):
        try:
            measure = ir_measures.parse_measure(name)
            ir_measures.calc_aggregate([measure], {"q": {"d": 1}}, {"q": {"d": 1.0}})
        except (AssertionError, KeyError, NameError, TypeError, ValueError) as error:
            raise InvalidInputError(f"ir-measures cannot compute {name!r}: {error}") from None
        measures.append(measure)
    if not measures:
        raise InvalidInputError("measures names no measure")
    return measures


def evaluate(measures: list[Any], qrels: Qrels, run: Mapping[str, Scored]) -> Figures:
    """Means over the queries of `qrels`, where one that the run lacks counts as 0."""
    judged = {query: scored for query, scored in run.items() if query in qrels}
    figures = ir_measures.calc_aggregate(measures, qrels, judged)
    return {str(measure): figures[measure] for measure in measures}
