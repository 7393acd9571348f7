"""Joins each input row with its answer, in the output's format."""

import base64
import csv
import io
import json
import math
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ramet.batch.config import Format
from ramet.batch.files.records import Record
from ramet.batch.files.source import Source
from ramet.protocol.json_text import read_json

_BYTES_PER_WRITE = 2**18  # Few calls, and it stays in the processor's cache.
_ANSWER_BYTES_AT_ONCE = 2**23  # Once parsed, alternatives take several times as much.
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)*([eE][+-]?\d+)?")


class Writer:
    """Goes through the input once. Without `added` columns, as for a Batch file, it is not read."""

    def __init__(self, source: Source, output_format: Format, added: pa.Schema | None) -> None:
        self._source, self._format, self._added = source, output_format, added
        self._records = source.for_json() if output_format == "jsonl" else source.records()
        if output_format == "parquet":
            self._inputs = source.schema()
            self._tables = source.tables(self._inputs)
            self._unwritten: list[pa.Table] = []

    def write(self, stream: pa.NativeFile, answers: Iterable[bytes]) -> None:
        """A whole file, of the next rows. An answer is a JSON object's text."""
        if self._format == "jsonl":
            self._write_jsonl(stream, answers)
        else:
            write = self._write_parquet if self._format == "parquet" else self._write_csv
            write(stream, self._in_groups(answers))

    def _in_groups(self, answers: Iterable[bytes]) -> Iterator[list[bytes]]:
        group: list[bytes] = []
        size = 0
        for answer in answers:
            group.append(answer)
            size += len(answer)
            if len(group) == self._source.rows_at_once or size >= _ANSWER_BYTES_AT_ONCE:
                yield group
                group, size = [], 0
        if group:
            yield group

    def _write_jsonl(self, stream: pa.NativeFile, answers: Iterable[bytes]) -> None:
        pending = bytearray()
        for answer in answers:
            if self._added is None:
                pending += answer
            else:
                pending += _encoded(self._json_inputs(next(self._records))[:-1] + ", ")
                pending += memoryview(answer)[1:]
            pending += b"\n"
            if len(pending) >= _BYTES_PER_WRITE:
                stream.write(pending)
                pending = bytearray()
        stream.write(pending)

    def _json_inputs(self, record: Record) -> str:
        return record.json_text or _as_json({n: record.row.get(n) for n in self._source.columns})

    def _write_csv(self, stream: pa.NativeFile, groups: Iterable[list[bytes]]) -> None:
        assert self._added is not None
        names = self._added.names
        stream.write(_encoded(self._csv_lines([[*map(_as_cell, self._source.columns + names)]])))
        for group in groups:
            pairs = zip(islice(self._records, len(group)), group, strict=True)
            stream.write(_encoded(self._csv_lines(self._cells(*pair, names) for pair in pairs)))

    def _cells(self, record: Record, answer: bytes, added: list[str]) -> list[Any]:
        """A spreadsheet's own cells stay as they were: an id may begin with a minus."""
        inputs = map(record.row.get, self._source.columns)
        if self._source.format not in ("csv", "tsv"):
            inputs = map(_as_cell, inputs)
        return [*inputs, *map(_as_cell, map(read_json(answer).get, added))]

    def _csv_lines(self, rows: Iterable[list[Any]]) -> str:
        """All text is quoted, so that no locale's separator can start a cell inside it."""
        text, separator = io.StringIO(), "\t" if self._format == "tsv" else ","
        writer = csv.writer(text, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerows(rows)
        return text.getvalue()

    def _write_parquet(self, stream: pa.NativeFile, groups: Iterable[list[bytes]]) -> None:
        assert self._added is not None
        schema = pa.schema([*self._inputs, *self._added], self._inputs.metadata)
        with pq.ParquetWriter(stream, schema) as parquet:
            for group in groups:
                answers = pa.Table.from_pylist([*map(read_json, group)], self._added)
                inputs = self._next_columns(len(group))
                parquet.write_table(pa.table([*inputs, *answers.columns], schema=schema))

    def _next_columns(self, count: int) -> list[pa.Array | pa.ChunkedArray]:
        if self._source.format != "parquet":
            rows = [record.row for record in islice(self._records, count)]
            return [_array([row.get(f.name) for row in rows], f.type) for f in self._inputs]
        tables, rows_held = self._unwritten, sum(map(len, self._unwritten))
        while rows_held < count:
            tables.append(next(self._tables))
            rows_held += len(tables[-1])
        held = pa.concat_tables(tables)
        self._unwritten = [held.slice(count)] if rows_held > count else []
        return list(held.slice(0, count).columns)


def _array(values: list[Any], kind: pa.DataType) -> pa.Array:
    if kind == pa.string():
        values = [None if value is None else _encoded(_as_text(value)) for value in values]
    return pa.array(values, kind)


def _as_cell(value: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    if value is None or isinstance(value, int | float):
        return value
    text = _as_text(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _as_text(value: Any) -> str:
    value = _for_json(value)
    return value if isinstance(value, str) else _as_json(value)


def _as_json(value: Any) -> str:
    return json.dumps(_for_json(value), ensure_ascii=False)


def _for_json(value: Any) -> Any:
    """Parquet has values that JSON lacks."""
    if isinstance(value, dict):
        return {str(key): _for_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_for_json(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value if value is None or isinstance(value, str | int) else str(value)


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # JSON can spell half a surrogate pair.
