"""Reads runs and judgements, and writes runs."""

import gzip
import math
import os
import re
from array import array
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ramet.api.errors import InvalidInputError, RametError
from ramet.rerank.files.rows import (
    Row,
    column_name,
    fault,
    peek,
    read_cells,
    read_lines,
    separator_of,
)

Scored = dict[str, float]
"""One query's documents, best first."""
Qrels = dict[str, dict[str, int]]

_RUN_LAYOUTS = {6: "query Q0 document rank score tag", 3: "query document rank"}
_QRELS_LAYOUTS = {4: "query 0 document grade", 3: "query document grade"}
_QUERY_COLUMN = re.compile(r"(q|query|topic)(id|no)?")


@dataclass(slots=True)
class Candidates:
    """One query's lines of a run."""

    lines: dict[str, int] = field(default_factory=dict)  # By document.
    scores: "array[float]" = field(default_factory=lambda: array("d"))
    ranks: "array[float]" = field(default_factory=lambda: array("d"))

    def best_first(self) -> Scored:
        documents = list(self.lines)
        order = np.lexsort((self.ranks, np.negative(self.scores))).tolist()
        return {documents[place]: self.scores[place] for place in order}


def read_run(path: Path) -> dict[str, Candidates]:
    """A run with ranks and no scores gets each rank's negative as its score."""
    run: dict[str, Candidates] = {}
    header: list[str] = []
    for number, cells in _read_rows(path, _RUN_LAYOUTS, header):
        if len(cells) == 6:
            query, _, document, rank_text, score_text, _ = cells
            rank = _number(path, number, "rank", rank_text)
            score = _number(path, number, "score", score_text)
        elif header[2:] == ["score"]:
            query, document, score_text = cells
            rank, score = number, _number(path, number, "score", score_text)
        else:
            query, document, rank_text = cells
            rank = _whole_number(path, number, "rank", rank_text)
            score = -rank
        if (candidates := run.get(query)) is None:
            candidates = run[query] = Candidates()
        if (first := candidates.lines.setdefault(document, number)) != number:
            raise _duplicate(path, number, query, document, first)
        candidates.scores.append(score)
        candidates.ranks.append(rank)
    return run


def read_qrels(path: Path) -> Qrels:
    qrels: Qrels = {}
    lines: dict[tuple[str, str], int] = {}
    for number, (query, *_, document, grade) in _read_rows(path, _QRELS_LAYOUTS, []):
        if (first := lines.setdefault((query, document), number)) != number:
            raise _duplicate(path, number, query, document, first)
        qrels.setdefault(query, {})[document] = _whole_number(path, number, "grade", grade)
    return qrels


def check_output(path: Path, inputs: Iterable[Path]) -> None:
    """Finds out before the work what would otherwise lose it."""
    folder = path.resolve().parent
    if path.exists() and not path.is_file():
        raise InvalidInputError(f"the output {path} is not a regular file")
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InvalidInputError(f"cannot write {path}: {folder} is not a folder open to writing")
    if path.exists() and any(given.exists() and path.samefile(given) for given in inputs):
        raise InvalidInputError(f"the output {path} is also an input, which would be lost")


def write_run(path: Path, run: Mapping[str, Scored], tag: str) -> None:
    """The file is replaced whole or not at all."""
    target = path.resolve()
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(partial, "wt", encoding="utf-8", newline="\n") as file:
            for query, scored in run.items():
                for rank, (document, score) in enumerate(scored.items(), 1):
                    file.write(f"{query} Q0 {document} {rank} {score:.9g} {tag}\n")
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(target)
    except OSError as error:
        raise RametError(f"cannot write {path}: {error.strerror}") from None
    finally:
        partial.unlink(missing_ok=True)


def _read_rows(path: Path, layouts: dict[int, str], header: list[str]) -> Iterator[Row]:
    """Rows in one of `layouts`, the same throughout. Fills `header` if the file has one."""
    first, lines = peek(read_lines(path))
    separator = separator_of(first)
    rows = read_cells(lines, separator) if separator else ((n, [line]) for n, line in lines)
    found = False
    for number, cells in rows:
        names = [] if found or header else [column_name(cell) for cell in cells if cell]
        if separator in (None, "\t"):  # Runs mix tabs and spaces.
            cells = " ".join(cells).split()
        while cells and not cells[-1]:
            cells.pop()
        if names and _is_header(cells):
            header += names if separator else map(column_name, cells)
            continue
        if len(cells) not in layouts or not all(len(cell.split()) == 1 for cell in cells):
            expected = " or ".join(f"'{layout}'" for layout in layouts.values())
            raise fault(path, number, f"expected {expected}, not {' '.join(cells)!r:.60}")
        layouts, found = {len(cells): layouts[len(cells)]}, True
        yield number, cells
    if not found:
        raise InvalidInputError(f"{path} has only a header")


def _is_header(cells: list[str]) -> bool:
    has_number = any(re.fullmatch(r"[-+.,\d]+", cell) for cell in cells[2:])
    return bool(cells and _QUERY_COLUMN.fullmatch(column_name(cells[0]))) and not has_number


def _number(path: Path, line: int, name: str, text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise fault(path, line, f"the {name} {text!r:.40} is not a number such as 12 or 0.5")
    return value


def _whole_number(path: Path, line: int, name: str, text: str) -> int:
    if not (value := _number(path, line, name, text)).is_integer():
        raise fault(path, line, f"the {name} {text!r:.40} is not a whole number")
    return int(value)


def _duplicate(path: Path, line: int, query: str, document: str, first: int) -> InvalidInputError:
    cause = f"duplicate document {document!r} for query {query!r}, first on line {first}"
    return fault(path, line, cause)
