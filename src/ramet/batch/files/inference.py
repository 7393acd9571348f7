"""Finds Parquet types for columns that were read from JSONL or CSV."""

from collections.abc import Callable, Iterable
from itertools import batched

import pyarrow as pa

from ramet.batch.work import Row

MISFITS = pa.ArrowException, OverflowError, UnicodeError
# Every row takes room for every field of its column's type. Objects whose keys are data, such as
# ids, would take the square of their number, so a type may be this much wider than its widest row.
_USUAL_FIELDS, _SPARSEST = 1024, 8


def common_type(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    """Raises an `ArrowException` if none holds the values of both."""
    if first == second:
        return first
    pair = [pa.schema({"column": kind}) for kind in (first, second)]
    return pa.unify_schemas(pair, promote_options="permissive").types[0]


def infer_schema(columns: list[str], read: Callable[[], Iterable[Row]]) -> pa.Schema:
    """A column that no one type fits becomes text, as does one of objects with ever new keys."""
    types, widened = dict.fromkeys(columns, pa.null()), set()
    widest = dict.fromkeys(columns, 0)
    for group in batched(read(), 1024):
        for name, known in types.items():
            if known == pa.string():
                continue
            values = [row.get(name) for row in group]
            try:
                merged = common_type(known, pa.infer_type(values))
                if merged != known and (fields := _fields(merged)) > _USUAL_FIELDS:
                    widest[name] = max(widest[name], *(_fields(pa.infer_type([v])) for v in values))
                    if fields > _SPARSEST * widest[name]:
                        types[name] = pa.string()
                        continue
                found = pa.array(values).type
                types[name] = common_type(known, found)
                if pa.null() != known != found != pa.null():
                    widened.add(name)
            except MISFITS:
                types[name] = pa.string()
    # A wider type need not hold every value: a float does not hold a 64-bit id.
    for group in batched(read() if widened else (), 1024):
        for name in widened:
            try:
                pa.array([row.get(name) for row in group], types[name])
            except MISFITS:
                types[name] = pa.string()
    # Parquet cannot hold an object without fields.
    return pa.schema({n: pa.string() if "struct<>" in str(t) else t for n, t in types.items()})


def _fields(kind: pa.DataType) -> int:
    """At all depths."""
    return sum(1 + _fields(kind.field(place).type) for place in range(kind.num_fields))
