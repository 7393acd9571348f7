"""Reads the rows of JSONL and Parquet files."""

import io
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from ramet.api.errors import InvalidInputError
from ramet.batch.files.location import Location
from ramet.batch.work import Row
from ramet.protocol.json_text import read_json
from ramet.rerank.files.rows import is_undecodable

ENCODING_ADVICE = "save it as UTF-8, or give its encoding, as in --encoding cp1252 or utf-16"


class Record(NamedTuple):
    line: int  # In Parquet, the row's number.
    row: Row
    fault: str | None = None
    json_text: str | None = None  # Copied to a JSONL output, so that every number keeps its form.


def read_lines(file: Location, encoding: str) -> Iterator[tuple[int, str]]:
    """With their endings. Bytes that do not fit the encoding are kept as surrogates."""
    with file.doing("read"), file.system.open_input_stream(file.path, file.compression) as stream:
        try:
            yield from enumerate(io.TextIOWrapper(stream, encoding, "surrogateescape", ""), 1)
        except UnicodeError:
            raise InvalidInputError(f"{file} is not {encoding}; {ENCODING_ADVICE}") from None


def json_lines(file: Location, encoding: str) -> Iterator[tuple[int, str]]:
    for number, line in read_lines(file, encoding):
        if text := line.lstrip("\ufeff").strip():  # Joined files have a mark at each seam.
            yield number, text


def read_jsonl(file: Location, encoding: str) -> Iterator[Record]:
    for number, text in json_lines(file, encoding):
        if number == 1 and (text == "[" or text.startswith("[{")):
            raise InvalidInputError(f"{file} is a JSON array; write one object a line")
        try:
            if is_undecodable(text):
                raise ValueError(f"not {encoding}; {ENCODING_ADVICE}")
            if not isinstance(row := read_json(text), dict):
                raise ValueError("not a JSON object")
        except (ValueError, RecursionError) as error:
            cause = f"not valid JSON ({error.msg})" if hasattr(error, "msg") else error
            yield Record(number, {}, f"{file.name}, line {number}: {cause}: {text!a:.200}")
        else:
            yield Record(number, row, None, text if row else None)


def parquet_schema(file: Location) -> pa.Schema:
    with file.doing("read"):
        return pq.read_schema(file.path, filesystem=file.system)


def parquet_rows(file: Location) -> int:
    with file.doing("read"):
        return int(pq.read_metadata(file.path, filesystem=file.system).num_rows)


def parquet_batches(
    file: Location, rows: int, wanted: list[str] | None = None
) -> Iterator[pa.RecordBatch]:
    """Of at most `rows` rows, and only the `wanted` columns, if given."""
    with file.doing("read"), file.system.open_input_file(file.path) as stream:
        # Without these two, a whole row group would be held in memory.
        parquet = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        names = [name for name in parquet.schema_arrow.names if wanted is None or name in wanted]
        yield from parquet.iter_batches(rows, columns=names)


def read_parquet(file: Location, rows: int, wanted: list[str] | None) -> Iterator[Record]:
    """The arguments are `parquet_batches`'s."""
    number = 0
    for batch in parquet_batches(file, rows, wanted):
        columns = {}
        for name in batch.column_names:
            try:
                columns[name] = _as_python(batch[name])
            except (OverflowError, ValueError) as error:
                raise InvalidInputError(f"{file}: cannot read column {name!r}: {error}") from None
        for place in range(batch.num_rows):
            number += 1
            yield Record(number, {name: column[place] for name, column in columns.items()})


def _as_python(column: pa.Array) -> list[object]:
    kind = column.type
    # Python's have no nanoseconds, and end in the year 9999.
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind) or pa.types.is_time(kind):
        column = column.cast(pa.string())
    try:
        return list(column.to_pylist(maps_as_pydicts="lossy"))
    except UnicodeDecodeError:
        if pa.types.is_nested(kind):
            raise
    cells = column.cast(pa.large_binary()).to_pylist()  # So that only such a row fails.
    return [None if cell is None else cell.decode(errors="surrogateescape") for cell in cells]
