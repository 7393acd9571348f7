"""A job's input: its files, checked from end to end before any work starts."""

import hashlib
import json
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np
import pyarrow as pa

from ramet.api.errors import InvalidInputError, RametError
from ramet.batch.files.finding import find_files, partition_values
from ramet.batch.files.inference import infer_schema
from ramet.batch.files.location import Location
from ramet.batch.files.records import (
    Record,
    json_lines,
    parquet_batches,
    parquet_rows,
    parquet_schema,
    read_jsonl,
    read_parquet,
)
from ramet.batch.files.spreadsheets import read_csv
from ramet.batch.requests import CALL_COLUMNS, PARAMS_COLUMN, PROMPT_COLUMNS, without_padding
from ramet.batch.template import Template
from ramet.batch.work import Row, Work
from ramet.rerank.files.rows import column_name

_DUPLICATES_SHOWN = 5
_ROWS_AT_ONCE, _BYTES_AT_ONCE = 4096, 2**26


class Source:
    def __init__(self, location: Location, template: str | None, encoding: str) -> None:
        self.location, self.files = location, find_files(location)
        assert self.files[0].format is not None
        self.format = self.files[0].format
        self._encoding, self._stamps = encoding, [_stamp(file) for file in self.files]
        self._partitions = [partition_values(location, file) for file in self.files]
        if self.format == "parquet":  # A record may hold only some of its file's columns.
            self._partitions = [
                values and _lacking(parquet_schema(file).names, values)
                for file, values in zip(self.files, self._partitions, strict=True)
            ]
        self._reading = self._first_unchecked = 0  # Places among the files.
        self._needed: Sequence[str] = Template(template).columns if template else PROMPT_COLUMNS
        self.rows = 0
        self._all_json = True
        rows_with, id_hashes = self._survey()
        self.columns = list(rows_with)
        size = sum(size for size, _ in self._stamps)
        self.rows_at_once = min(_ROWS_AT_ONCE, 1 + _BYTES_AT_ONCE * self.rows // size)
        """To hold in memory, since a row may carry an image."""
        # By most rows, so that one malformed line does not decide it.
        prompts = sum(rows_with[name] for name in chain(*self._spellings(PROMPT_COLUMNS).values()))
        calls = min(rows_with["custom_id"], rows_with["body"])
        self.has_calls = self.format == "jsonl" and not template and calls > prompts
        """Whether it is an OpenAI Batch file."""
        if self.has_calls:
            self._check_ids(id_hashes)
        self._used = self._spellings(
            CALL_COLUMNS if self.has_calls else [*self._needed, PARAMS_COLUMN]
        )
        if not self.has_calls:
            self._check_columns(bool(template))

    @property
    def has_params(self) -> bool:
        return PARAMS_COLUMN in self._used

    def records(self, wanted: list[str] | None = None) -> Iterator[Record]:
        """Of Parquet files, only the `wanted` columns are read."""
        for place, file in enumerate(self.files):
            self._reading = place
            if self.format == "parquet":
                records = read_parquet(file, self.rows_at_once, wanted)
            elif self.format == "jsonl":
                records = read_jsonl(file, self._encoding)
            else:
                records = read_csv(file, self._encoding, self._needed)
            values = self._partitions[place]
            yield from (_extended(record, values) for record in records) if values else records

    def for_json(self) -> Iterator[Record]:
        """Records with `json_text` or a `row`. Lines known to be good are not parsed again."""
        if not self._all_json or any(self._partitions):
            return self.records()
        lines = (line for file in self.files for line in json_lines(file, self._encoding))
        return (Record(number, {}, None, text) for number, text in lines)

    def tables(self, schema: pa.Schema) -> Iterator[pa.Table]:
        """The rows of Parquet files as they are stored, under the `schema` of all."""
        for file, values in zip(self.files, self._partitions, strict=True):
            for batch in parquet_batches(file, self.rows_at_once):
                held = dict(zip(batch.column_names, batch.columns, strict=True))
                held |= {
                    n: pa.repeat(pa.scalar(v, "string"), len(batch)) for n, v in values.items()
                }
                columns = [
                    held[name].cast(kind) if name in held else pa.nulls(len(batch), kind)
                    for name, kind in zip(schema.names, schema.types, strict=True)
                ]
                yield pa.table(columns, schema=schema)

    def works(self, wanted: bytes) -> Iterator[Work]:
        """The rows whose place in `wanted` is not zero, with only the columns that are read."""
        used = self._used.items()
        records = self.records([*chain(*self._used.values())])
        for index, (record, is_wanted) in enumerate(zip(records, wanted, strict=False)):
            if is_wanted:
                row = {name: _first_held(record.row, spellings) for name, spellings in used}
                if self.format == "parquet":
                    row = without_padding(row, from_arrow=row)
                yield Work(index, row, error=record.fault)

    def schema(self) -> pa.Schema:
        if self.format != "parquet":
            return infer_schema(self.columns, lambda: (record.row for record in self.records()))
        try:
            schemas = [parquet_schema(file) for file in self.files]
            schemas.append(pa.schema(dict.fromkeys(chain(*self._partitions), pa.string())))
            unified = pa.unify_schemas(schemas, promote_options="permissive")
        except pa.ArrowException as error:
            raise InvalidInputError(f"the files of {self.location} disagree: {error}") from None
        return pa.schema([field.with_nullable(True) for field in unified], _pandas_index(unified))

    def digest(self) -> str:
        """Of the files' bytes, in order, so that a copy is the same input."""
        digest = hashlib.sha256()
        for file in self.files:
            with file.doing("read"), file.system.open_input_stream(file.path, None) as stream:
                while block := stream.read(1 << 20):
                    digest.update(block)
        return digest.hexdigest()

    def partitions_digest(self) -> str | None:
        """Of the folders' values that prompts are made from, if any. `digest` misses them."""
        used = {*chain(*self._used.values())}
        read = [{n: v for n, v in values.items() if n in used} for values in self._partitions]
        return hashlib.sha256(json.dumps(read).encode()).hexdigest() if any(read) else None

    def check_unchanged(self) -> None:
        self._check_stamps(range(len(self.files)))

    def check_rows_read(self) -> None:
        """That those read since the last call came from unchanged files."""
        self._check_stamps(range(self._first_unchecked, self._reading + 1))
        self._first_unchecked = self._reading

    def _check_stamps(self, places: range) -> None:
        for place in places:
            if _stamp(file := self.files[place]) != self._stamps[place]:
                raise RametError(f"{file} changed while the job ran")

    def _survey(self) -> "tuple[Counter[str], array[int]]":
        """Counts the rows. Returns how many have each column, and a hash of each custom_id."""
        id_hashes, fault = array("q"), None
        rows_with: Counter[str] = Counter()
        if self.format == "parquet":
            self.rows, self._all_json = sum(map(parquet_rows, self.files)), False
            rows_with.update(name for file in self.files for name in parquet_schema(file).names)
            rows_with.update(chain(*self._partitions))
        else:
            for record in self.records():
                self.rows += 1
                for name in record.row:
                    rows_with[name] += 1
                if record.json_text is None:
                    self._all_json, fault = False, fault or record.fault
                if (custom_id := record.row.get("custom_id")) not in (None, ""):
                    id_hashes.append(hash(str(custom_id)))
        if not self.rows:
            raise InvalidInputError(f"{self.location} has no rows")
        if fault and not rows_with:
            raise InvalidInputError(f"no row can be read: {fault}")
        return rows_with, id_hashes

    def _spellings(self, names: Sequence[str]) -> dict[str, list[str]]:
        """How the files spell each that they have, best first: "Prompt" will do for "prompt"."""
        loosely: dict[str, list[str]] = {}
        for column in reversed(self.columns):
            loosely.setdefault(column_name(column), []).append(column)
        found = {name: loosely.get(column_name(name)) for name in names}
        return {name: sorted(alike, key=name.__ne__) for name, alike in found.items() if alike}

    def _check_columns(self, templated: bool) -> None:
        missing = [name for name in self._needed if name not in self._used]
        has = f"{self.location} has {', '.join(map(repr, self.columns)):.300}"
        if templated and missing:
            raise InvalidInputError(
                f"the template names the column {missing[0]!r}, but {has}; "
                "write {{ and }} for braces that are text"
            )
        if len(missing) == len(self._needed):
            raise InvalidInputError(f"give a prompt or messages column, or a --template: {has}")

    def _check_ids(self, hashes: "array[int]") -> None:
        values, counts = np.unique(np.frombuffer(hashes, np.int64), return_counts=True)
        if not (suspects := set(values[counts > 1].tolist())):
            return
        first: dict[str, str] = {}
        repeats = []
        for file in self.files:
            for record in read_jsonl(file, self._encoding):
                if hash(custom_id := str(record.row.get("custom_id"))) in suspects:
                    place = f"{file.name}, line {record.line}"
                    if custom_id in first:
                        repeats.append(
                            f"{custom_id!r:.80} in {place} (first in {first[custom_id]})"
                        )
                    first.setdefault(custom_id, place)
        if repeats:
            more = len(repeats) - _DUPLICATES_SHOWN
            shown = "; ".join(repeats[:_DUPLICATES_SHOWN]) + (f"; {more} more" if more > 0 else "")
            raise InvalidInputError(f"duplicate custom_id: {shown}")


def _pandas_index(schema: pa.Schema) -> dict[str, str] | None:
    """Metadata by which pandas knows an unnamed index that it stored as a column."""
    known = schema.pandas_metadata or {}
    if "__index_level_0__" not in (index := known.get("index_columns", [])):
        return None
    columns = [column for column in known["columns"] if column.get("field_name") in index]
    return {"pandas": json.dumps({"index_columns": index, "columns": columns})}


def _lacking(columns: Iterable[str], values: Row) -> Row:
    """A file's own column wins over a folder's name."""
    held = set(map(column_name, columns))
    return {name: value for name, value in values.items() if column_name(name) not in held}


def _extended(record: Record, values: Row) -> Record:
    if (record.fault and not record.row) or not (added := _lacking(record.row, values)):
        return record
    text = record.json_text
    text = text and f"{text[:-1]}, {json.dumps(added, ensure_ascii=False)[1:]}"
    return record._replace(row=record.row | added, json_text=text)


def _first_held(row: Row, names: list[str]) -> object:
    for name in names:
        if name in row:
            return row[name]
    return None


def _stamp(file: Location) -> tuple[int, int]:
    info = file.info()
    return info.size, info.mtime_ns
