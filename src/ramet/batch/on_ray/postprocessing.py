"""Puts each answer beside its row's input columns."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from ramet.api.errors import InvalidInputError
from ramet.batch.columns import blank_answer, output_schema, plain_row
from ramet.batch.config import ProcessorConfig
from ramet.batch.files.inference import MISFITS, common_type
from ramet.batch.on_ray.parcels import unpack
from ramet.batch.work import Row, Work

RowFunction = Callable[[Row], Mapping[str, Any]]


def call_on_row(function: RowFunction, row: Row) -> Mapping[str, Any]:
    made = function(dict(row))
    if not isinstance(made, Mapping):
        raise InvalidInputError(f"it must return a dict, not {made!r:.60}")
    return made


class PostprocessWorker:
    def __init__(self, config: ProcessorConfig, postprocess: RowFunction | None) -> None:
        self._postprocess, self._blank = postprocess, blank_answer(config)
        self._answers = output_schema(config)
        self._types: dict[str, pa.DataType] = {}  # Of the columns that postprocess has made.

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        for parcel in unpack(block):
            if parcel.fault:
                raise parcel.fault
            assert parcel.inputs is not None
            inputs, works = parcel.inputs, parcel.works
            if self._postprocess:
                added = self._postprocessed(inputs.to_pylist(), works)
            else:
                rows = [plain_row(work, self._answers.names) for work in works]
                added = pa.Table.from_pylist(rows, self._answers)
            yield pa.table(inputs.columns + added.columns, inputs.column_names + added.column_names)

    def _postprocessed(self, inputs: list[Row], works: list[Work]) -> pa.Table:
        made = [self._made(row, work) for row, work in zip(inputs, works, strict=True)]
        if not self._types:  # Every row so far has failed, and still needs the others' columns.
            self._made(inputs[0], Work(0, works[0].row, answer=self._blank))
        rows = [row | {"error": work.error} for row, work in zip(made, works, strict=True)]
        schema = pa.schema(self._types | {"error": pa.string()})
        with suppress(*MISFITS):
            return pa.Table.from_pylist(rows, schema)
        return pa.Table.from_pylist([_fitting(row, schema) for row in rows], schema)

    def _made(self, inputs: Row, work: Work) -> Row:
        assert self._postprocess
        if work.answer is None:
            return {}
        answer = plain_row(work, self._answers.names)
        shown = inputs | work.row | answer
        try:
            returned = call_on_row(self._postprocess, shown)
            # What it only hands back, as in dict(row, score=1), is in the output already.
            handed_back = {n for n in (*inputs, "error") if returned.get(n, ...) is shown[n]}
            made = {n: _storable(value) for n, value in returned.items() if n not in handed_back}
            self._types |= {name: self._type(name, value, answer) for name, value in made.items()}
        except Exception as error:
            work.fail(error, "postprocess")
            return {}
        if taken := [name for name in made if name in inputs or name == "error"]:
            raise InvalidInputError(
                f"postprocess cannot change the output column {taken[0]!r}; return another name"
            )
        return made

    def _type(self, name: str, value: Any, answer: Row) -> pa.DataType:
        """One that fits this value and all earlier ones."""
        if not isinstance(name, str):
            raise InvalidInputError(f"a column's name must be text, not {name!r:.60}")
        if name in answer and value is answer[name]:
            return self._answers.field(name).type
        found, known = pa.array([value]).type, self._types.get(name, pa.null())
        with suppress(pa.ArrowException):
            return common_type(known, found)
        raise InvalidInputError(f"{name} is {found} here, but {known} in other rows")


def _storable(value: Any) -> Any:
    """Arrow takes neither pydantic's models, such as `SamplingParams`, nor matrices."""
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    return value.tolist() if isinstance(value, np.ndarray) and value.ndim != 1 else value


def _fitting(row: Row, schema: pa.Schema) -> Row:
    """A wider type need not hold every value: a float does not hold a 64-bit id."""
    for name, value in row.items():
        try:
            pa.array([value], kind := schema.field(name).type)
        except MISFITS:
            return {"error": f"postprocess: {name} is {value!r:.60} here, but {kind} in other rows"}
    return row
