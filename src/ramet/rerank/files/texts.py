"""Reads corpora and queries: JSONL as in BEIR, or TSV as in MS MARCO."""

import json
from array import array
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ramet.rerank.files.rows import (
    Line,
    column_name,
    fault,
    peek,
    read_cells,
    read_lines,
    separator_of,
)
from ramet.text.tokenizer import check_unicode

_ID_NAMES = ("id", "docid", "corpusid", "pid", "docno", "qid", "queryid")
_TEXT_NAMES = ("text", "contents", "passage", "body", "query")
_MOST_TITLE_ROWS = 8  # Above a header. They become entries that no run names.


class Entry(NamedTuple):
    line: int
    id: str
    text: str


def read_entries(path: Path, wanted: Container[str]) -> Iterator[Entry]:
    """The entries with wanted ids. Every line is checked, and all ids must differ."""
    hashes = array("q")  # Eight bytes for each id of a corpus too large to hold.
    for entry in _all_entries(path):
        hashes.append(hash(entry.id))
        if entry.id in wanted:
            check_unicode(entry.text, f"{path}, line {entry.line}: the text")
            yield entry
    ordered = np.sort(np.frombuffer(hashes, np.int64))
    if suspects := set(ordered[1:][ordered[1:] == ordered[:-1]].tolist()):
        _report_duplicate(path, suspects)


def _report_duplicate(path: Path, hashes: set[int]) -> None:
    if not path.is_file():
        raise fault(path, 1, "an id is repeated; give a file in place of a pipe to learn where")
    first_lines: dict[str, int] = {}
    for line, entry_id, _ in _all_entries(path):
        if hash(entry_id) in hashes and (first := first_lines.setdefault(entry_id, line)) != line:
            raise fault(path, line, f"duplicate id {entry_id!r}, first on line {first}")


def _all_entries(path: Path) -> Iterator[Entry]:
    first, lines = peek(read_lines(path))
    if first.lstrip().startswith(("{", "[")):
        entries = _json_entries(path, lines)
    else:
        entries = _table_entries(path, lines, separator_of(first) or "\t")
    for entry in entries:
        if not entry.id:
            raise fault(path, entry.line, "the id is empty")
        yield entry


def _json_entries(path: Path, lines: Iterator[Line]) -> Iterator[Entry]:
    for number, line in lines:
        try:
            record = json.loads(line)
        except ValueError as error:
            cause = getattr(error, "msg", error)
            raise fault(path, number, f"expected one whole JSON object a line ({cause})") from None
        if not isinstance(record, dict):
            raise fault(path, number, "expected one JSON object a line")
        if not ("_id" in record and "text" in record):
            record = {column_name(key): value for key, value in record.items()}
        yield _named_entry(path, number, record)


def _table_entries(path: Path, lines: Iterator[Line], separator: str) -> Iterator[Entry]:
    header: list[str] | None = None
    for place, (number, cells) in enumerate(read_cells(lines, separator)):
        may_be_header = header is None and place <= _MOST_TITLE_ROWS
        if may_be_header and _is_header(names := [column_name(cell) for cell in cells]):
            header = names
        elif len(cells) < 2:
            raise fault(path, number, f"expected an id, {separator!r} and a text: {cells[0]!r:.40}")
        elif header is None:
            glue = " " if separator == "\t" else f"{separator} "
            yield Entry(number, cells[0], glue.join(filter(None, cells[1:])))
        elif any(cells[len(header) :]):
            raise fault(path, number, f"{len(cells)} columns, but the header has {len(header)}")
        else:
            yield _named_entry(path, number, dict(zip(header, cells, strict=False)))


def _is_header(names: list[str]) -> bool:
    return not ({*names}.isdisjoint(_ID_NAMES) or {*names}.isdisjoint(_TEXT_NAMES))


def _named_entry(path: Path, number: int, record: Mapping[str, Any]) -> Entry:
    id_name = next((name for name in ("_id", *_ID_NAMES) if name in record), None)
    text_name = next((name for name in _TEXT_NAMES if name in record), None)
    if id_name is None or text_name is None:
        raise fault(path, number, f"there is no {'_id' if id_name is None else 'text'} field")
    if type(record[id_name]) not in (str, int):
        raise fault(path, number, f"the id must be a string, not {record[id_name]!r:.40}")
    parts = [part for part in (record.get("title"), record[text_name]) if part is not None]
    if not all(isinstance(part, str) for part in parts):
        raise fault(path, number, "the title and text must be strings")
    return Entry(number, str(record[id_name]).strip(), " ".join(parts).strip())
