"""Results as plain tuples, which pickle several times as fast as their classes do."""

from collections.abc import Iterator
from dataclasses import fields
from operator import attrgetter
from typing import Any

from ramet.api.results import CompletionOutput, RequestOutput, VersionRun

Packed = list[tuple[Any, Any]]

# The last field of each holds other classes.
_of_request = attrgetter(*(field.name for field in fields(RequestOutput)[:-1]))
_of_output = attrgetter(*(field.name for field in fields(CompletionOutput)[:-1]))


def pack(results: list[RequestOutput]) -> Packed:
    def pack_output(output: CompletionOutput) -> tuple[Any, ...]:
        return _of_output(output), *map(tuple, output.weight_versions)

    return [(_of_request(result), tuple(map(pack_output, result.outputs))) for result in results]


def unpack(packed: Packed) -> list[RequestOutput]:
    def unpack_output(output: tuple[Any, ...]) -> CompletionOutput:
        return CompletionOutput(*output[0], weight_versions=[*map(VersionRun._make, output[1:])])

    rows: Iterator[Any] = ((*own, [*map(unpack_output, outputs)]) for own, outputs in packed)
    return [RequestOutput(*row) for row in rows]
