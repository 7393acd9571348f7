"""Measures runs against judgements, with ir-measures."""

import ast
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
            measure = _measure(ast.parse(name, mode="eval").body)
            if measure.params.get("cutoff", 1) < 1:  # trec_eval would abort the process.
                raise ValueError("the cutoff must be 1 or more")
            ir_measures.evaluator([measure], {"1": {"d": 1}})
        except (AssertionError, KeyError, SyntaxError, TypeError, ValueError) as error:
            raise InvalidInputError(f"ir-measures cannot compute {name!r}: {error}") from None
        measures.append(measure)
    if not measures:
        raise InvalidInputError("measures names no measure")
    return measures


def _measure(written: ast.expr) -> Any:
    """ir-measures' own parser needs parts of `ast` that Python 3.14 has dropped."""
    match written:
        case ast.Name(name) if name in ir_measures.measures.registry:
            return ir_measures.measures.registry[name]
        case ast.Call(ast.Name() as name, [], keywords):
            return _measure(name)(**{str(k.arg): ast.literal_eval(k.value) for k in keywords})
        case ast.BinOp(
            ast.Name() | ast.Call() as inner, ast.MatMult(), ast.Constant(int() | float())
        ):
            return _measure(inner) @ ast.literal_eval(written.right)
    raise ValueError("it is not a known measure, written like nDCG@10 or AP(rel=2)")


def evaluate(measures: list[Any], qrels: Qrels, run: Mapping[str, Scored]) -> Figures:
    """Means over the queries of `qrels`, where one that the run lacks counts as 0."""
    numbers = {query: str(number) for number, query in enumerate(qrels, 1)}  # As ERR requires.
    grades = {number: qrels[query] for query, number in numbers.items()}
    judged = {number: run[query] for query, number in numbers.items() if query in run}
    try:
        figures = ir_measures.calc_aggregate(measures, grades, judged)
    except Exception as error:  # Each of its providers fails in its own way.
        names = ", ".join(repr(str(measure)) for measure in measures)
        raise InvalidInputError(f"ir-measures cannot compute {names}: {error}") from None
    return {str(measure): figures[measure] for measure in measures}
