"""Results as columns of plain values, which pickle several times as fast as their classes do."""

from collections.abc import Sequence
from dataclasses import fields
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from ramet.api.messages import Alternatives, Floats, Ints
from ramet.api.ragged import run_spans
from ramet.api.results import CompletionOutput, RequestOutput, VersionRun
from ramet.front.alternatives import as_dicts


class Packed(NamedTuple):
    results: list[list[Any]]  # A column for each field but the last.
    outputs: list[list[Any]]  # Likewise.
    counts: Ints  # Of each result's outputs.
    versions: list[tuple[VersionRun, ...]]  # Equal ones are one object, which is pickled once.


def as_bytes(token_ids: Ints, logprobs: Floats, likeliest: Alternatives) -> list[bytes]:
    """Reads the alternatives of a job whose results will be packed, and spares it the dicts."""
    scores = likeliest.logprobs.astype(np.float32).view(np.int32)
    words = np.concatenate([likeliest.token_ids, scores], axis=1, dtype=np.int32)
    rows: list[bytes] = words.view(f"V{words[0].nbytes}").ravel().tolist()
    return rows


def pack(results: list[RequestOutput]) -> Packed:
    """Their alternatives must have been read `as_bytes`."""
    outputs = list(chain.from_iterable(result.outputs for result in results))
    versions = [tuple(output.weight_versions) for output in outputs]
    distinct = dict(zip(versions, versions, strict=True))
    return Packed(
        _columns(results, RequestOutput),
        _columns(outputs, CompletionOutput),
        np.array([len(result.outputs) for result in results], np.int64),
        [distinct[runs] for runs in versions],
    )


def unpack(packed: Packed) -> list[RequestOutput]:
    outputs = list(map(CompletionOutput, *packed.outputs))
    for output, runs in zip(outputs, packed.versions, strict=True):
        output.weight_versions += runs
        if output.top_logprobs:
            output.top_logprobs = _from_bytes(output.top_logprobs)
    groups = map(outputs.__getitem__, run_spans(packed.counts))
    results = list(map(RequestOutput, *packed.results, groups))
    for result in results:
        if (tops := result.prompt_top_logprobs) and len(tops) > 1:
            tops[1:] = _from_bytes(tops[1:])
    return results


def _columns(items: Sequence[Any], kind: type) -> list[list[Any]]:
    return [list(map(attrgetter(field.name), items)) for field in fields(kind)[:-1]]


def _from_bytes(rows: list[Any]) -> list[Any]:
    words = np.frombuffer(b"".join(rows), np.int32).reshape(len(rows), 2, -1)
    token_ids, logprobs = words[:, 0], words[:, 1].view(np.float32)
    return as_dicts(token_ids, logprobs, Alternatives(token_ids, logprobs))
