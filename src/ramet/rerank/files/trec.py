"""Reads runs and judgements, and writes runs."""

import gzip
import math
import os
import re
from array import array
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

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

_COLUMN_NAMES = {
    "query": r"(q|query|topic)(id|no)?",
    "document": r"(p|doc|document|corpus|passage)(id|no)?",
    "rank": r"rank",
    "score": r"score",
    "grade": r"score|grade|rel|relevance|label",
}


@dataclass(slots=True)
class Candidates:
    """One query's lines of a run."""

    lines: dict[str, int] = field(default_factory=dict)  # By document.
    scores: "array[float]" = field(default_factory=lambda: array("d"))
    ranks: "array[float]" = field(default_factory=lambda: array("d"))

    def best_first(self) -> Scored:
        documents = list(self.lines)
        order = np.lexsort((np.array(self.ranks), np.negative(self.scores))).tolist()
        return {documents[place]: self.scores[place] for place in order}


def read_run(path: Path) -> dict[str, Candidates]:
    """A run with ranks and no scores gets each rank's negative as its score."""
    run: dict[str, Candidates] = {}
    for number, row in _read_rows(path, "query Q0 document rank score tag", "query document rank"):
        query, document = row["query"], row["document"]
        rank = _whole_number(path, number, "rank", row["rank"]) if "rank" in row else number
        score = _number(path, number, "score", row["score"]) if "score" in row else -rank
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
    for number, row in _read_rows(path, "query 0 document grade", "query document grade"):
        query, document, grade = row["query"], row["document"], row["grade"]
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
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with TemporaryDirectory(prefix=".partial-", dir=target.parent) as folder:
            partial = Path(folder, path.name)  # gzip records the name.
            with opener(partial, "wt", encoding="utf-8", newline="\n") as file:
                for query, scored in run.items():
                    for rank, (document, score) in enumerate(scored.items(), 1):
                        file.write(f"{query} Q0 {document} {rank} {score:.9g} {tag}\n")
            with partial.open("rb+") as written:
                os.fsync(written.fileno())
            partial.replace(target)
    except OSError as error:
        raise RametError(f"cannot write {path}: {error.strerror}") from None


def _read_rows(path: Path, *layouts: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's cells by column: as a header names them, or else in one of `layouts`."""
    first, lines = peek(read_lines(path))
    separator = separator_of(first)
    rows = read_cells(lines, separator) if separator else ((n, line.split()) for n, line in lines)
    number, cells = next(rows)
    wanted = [column for column in layouts[0].split() if column in _COLUMN_NAMES]
    if not (places := _header_places(cells, wanted)):
        yield from _unnamed_rows(path, chain([(number, cells)], rows), layouts, separator)
        return
    header_line = number
    for number, cells in rows:
        row = {column: "".join(cells[place : place + 1]) for column, place in places.items()}
        for column, text in row.items():
            if len(text.split()) != 1:
                raise fault(path, number, f"the {column} {text!r:.40} is empty or has a space")
        yield number, row
    if number == header_line:
        raise InvalidInputError(f"{path} has only a header")


def _header_places(cells: list[str], wanted: list[str]) -> dict[str, int]:
    """Empty unless the cells name the query, the document and a number."""
    names = [column_name(cell) for cell in cells]
    # The last match wins. Beside "qid", "query" is the text; beside "docno", "docid" is internal.
    weakest_first = sorted(names, key=lambda name: (name.endswith("no"), name.endswith("id")))
    places = {
        column: names.index(name)
        for column in wanted
        for name in weakest_first
        if re.fullmatch(_COLUMN_NAMES[column], name)
    }
    return places if places.keys() > {"query", "document"} else {}


def _unnamed_rows(
    path: Path, rows: Iterable[Row], layouts: Iterable[str], separator: str | None
) -> Iterator[tuple[int, dict[str, str]]]:
    by_width = {len(layout.split()): layout.split() for layout in layouts}
    for number, cells in rows:
        words = " ".join(cells).split()  # Runs mix tabs and spaces.
        misaligned = separator in (",", ";") and words != cells[: len(words)]
        if len(words) not in by_width or misaligned:
            expected = " or ".join(repr(" ".join(columns)) for columns in by_width.values())
            raise fault(path, number, f"expected {expected}, not {' '.join(cells)!r:.60}")
        by_width = {len(words): by_width[len(words)]}  # The first row settles the layout.
        yield number, dict(zip(by_width[len(words)], words, strict=True))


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
