"""The host's state of each running sequence, in arrays, so that decoding needs no Python loop."""

import math
import mmap
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ramet.api.errors import RametError
from ramet.api.messages import (
    Alternatives,
    EngineLimits,
    Finish,
    Floats,
    Ints,
    Tokens,
    distinct_params,
)
from ramet.api.ragged import expand_runs
from ramet.scheduler.sequence import Sequence

USUAL_STOP_IDS = 16


def _sparse_table(shape: tuple[int, int], dtype: DTypeLike) -> NDArray[Any]:
    """Takes memory only where it is written. NumPy's own arrays would ask for huge pages."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), dtype).reshape(shape)


class Rows:
    def __init__(self, count: int, limits: EngineLimits) -> None:
        self._limits = limits
        self.vacant = list(reversed(range(count)))
        self._admissions = 0
        self._unwritten: list[Sequence] = []
        self.weight_version = "0"  # It changes only while no row is occupied.
        self.sequences: dict[int, Sequence] = {}  # By row.
        self.failures: dict[int, RametError] = {}  # By request, until they are reported.

        by_position = (count, limits.max_model_len)
        self.tokens = _sparse_table(by_position, np.int32)
        self.slots = _sparse_table(by_position, np.int32)  # Of decodes. The tree has a prompt's.
        self.logprobs = _sparse_table(by_position, np.float32)

        self.admission = np.zeros(count, np.int64)  # Tells a row's tenants apart; 0 when vacant.
        self.request_id = np.zeros(count, np.int64)
        self.priority = np.zeros(count, np.int64)
        self.length = np.zeros(count, np.int64)  # Tokens whose values the host knows.
        self.scheduled = np.zeros(count, np.int64)  # The next position to run.
        self.reported = np.zeros(count, np.int64)  # Tokens that the front door has.
        self.max_length = np.zeros(count, np.int64)
        self.cached_tokens = np.zeros(count, np.int64)
        self.alternatives = np.zeros(count, np.int64)
        self.decoding = np.zeros(count, np.bool_)
        self.constrained = np.zeros(count, np.bool_)
        self.horizon = np.full(count, -1, np.int64)  # -1 where the request sets none.
        self.always_drafts = np.zeros(count, np.bool_)  # Whatever `auto` would do.
        self.draft_record = np.zeros((2, count))  # Recent draft tokens: accepted, and expected.
        self.streaming = np.zeros(count, np.bool_)
        self.stop_ids = np.full((count, 0), -1, np.int32)  # Padded with -1.
        self._stop_counts = np.zeros(count, np.int64)

    def occupy(self, sequence: Sequence) -> None:
        """Its columns are those of a vacant row until `write_occupants`."""
        sequence.row = self.vacant.pop()
        self.sequences[sequence.row] = sequence
        self._unwritten.append(sequence)

    def write_occupants(self) -> None:
        sequences, self._unwritten = self._unwritten, []
        if not sequences:
            return
        rows = np.array([sequence.row for sequence in sequences])
        self.admission[rows] = np.arange(len(rows)) + (self._admissions + 1)
        self._admissions += len(rows)
        self.request_id[rows] = [sequence.request.request_id for sequence in sequences]
        self.priority[rows] = [sequence.request.priority for sequence in sequences]
        self.length[rows] = self.reported[rows] = [len(sequence.tokens) for sequence in sequences]
        self.cached_tokens[rows] = [sequence.cached_tokens for sequence in sequences]
        if generating := [each for each in sequences if each.request.params is not None]:
            self._write_generating(generating)

    def vacate(self, rows: Ints) -> None:
        vacated = rows.tolist()
        for row in vacated:
            self.sequences.pop(row).row = -1
        self.vacant += vacated
        for column in (
            self.admission, self.priority, self.scheduled, self.alternatives, self.decoding,
            self.constrained, self.always_drafts, self.streaming, self._stop_counts,
        ):  # fmt: skip
            column[rows] = 0
        self.horizon[rows] = self.stop_ids[rows] = -1
        self.draft_record[:, rows] = 0
        if self.stop_ids.shape[1] > USUAL_STOP_IDS:  # One long list must not slow later requests.
            self.stop_ids = self.stop_ids[:, : self._stop_counts.max()]

    def runs_below(self, priority: int) -> bool:
        """Whether a running sequence is less urgent than `priority`."""
        return bool(self.admission[self.priority > priority].any())

    def last_in_rank(self) -> Sequence:
        return max(self.sequences.values(), key=lambda sequence: sequence.rank)

    def runnable_decodes(self) -> Ints:
        return (self.decoding & (self.scheduled + 1 < self.max_length)).nonzero()[0]

    def put_drafts(self, drafts: dict[Sequence, Ints]) -> Ints:
        """Write them after their rows' newest tokens. Returns their lengths, by row."""
        counts = np.zeros_like(self.length)
        for sequence, tokens in drafts.items():
            row, length = sequence.row, self.length[sequence.row]
            self.tokens[row, length : length + len(tokens)] = tokens
            counts[row] = len(tokens)
        return counts

    def finishes(self, rows: Ints, offsets: Ints, token_ids: Ints, logprobs: Floats) -> Ints:
        """The `Finish` that each token would be, `offsets` after its row's newest."""
        finishes = np.zeros(len(rows), np.int8)
        finishes[self.length[rows] + offsets + 1 == self.max_length[rows]] = Finish.LENGTH.value
        finishes[(self.stop_ids[rows] == token_ids[:, None]).any(axis=1)] = Finish.STOP.value
        finishes[~np.isfinite(logprobs)] = Finish.NOT_FINITE.value
        return finishes

    def append(self, rows: Ints, offsets: Ints, token_ids: Ints, logprobs: Floats) -> None:
        positions = self.length[rows] + offsets
        self.tokens[rows, positions] = token_ids
        self.logprobs[rows, positions] = logprobs
        np.maximum.at(self.length, rows, positions + 1)

    def report(
        self, rows: Ints, finishes: Ints, step: tuple[Alternatives, Ints] | None = None
    ) -> Tokens:
        """Hand over unreported tokens. `step` has alternatives, and each row's last among them."""
        first = self.reported[rows]
        counts = self.length[rows] - first
        self.reported[rows] += counts
        owners, offsets = expand_runs(counts)
        cells = rows[owners], first[owners] + offsets
        # Rows that want none may have older tokens to report, and get any.
        alternatives = step and step[0].at(np.maximum((step[1] + 1 - counts)[owners] + offsets, 0))
        return Tokens(
            self.request_id[rows],
            counts,
            finishes,
            self.cached_tokens[rows],
            self.tokens[cells],
            self.logprobs[cells],
            alternatives,
            self.weight_version,
        )

    def _write_generating(self, sequences: list[Sequence]) -> None:
        context, tokens = self._limits.max_model_len, self.tokens.reshape(-1).data
        for sequence in sequences:
            assert sequence.path
            start = sequence.row * context
            tokens[start : start + len(sequence.path)] = sequence.path
        rows, requests = np.array([s.row for s in sequences]), [s.request for s in sequences]
        distinct, kinds = distinct_params(requests)
        most, alternatives, horizons = np.array([
            [min(params.max_tokens or context, context) for params in distinct],
            [params.logprobs or 0 for params in distinct],
            [-1 if p.speculation_horizon is None else p.speculation_horizon for p in distinct],
        ])[:, kinds]  # fmt: skip
        self.max_length[rows] = np.minimum(most + [len(r.prompt) for r in requests], context)
        self.horizon[rows], self.alternatives[rows] = horizons, alternatives
        self.constrained[rows] = [sequence.constraint is not None for sequence in sequences]
        self.always_drafts[rows] = np.where(horizons < 0, self.constrained[rows], horizons > 0)
        # Alternatives are too large to keep, so they leave in the step that makes them.
        self.streaming[rows] = (alternatives > 0) | [request.stream for request in requests]

        eos = self._limits.eos_token_ids
        stops = [
            [*{*params.stop_token_ids, *(() if params.ignore_eos else eos)}] for params in distinct
        ]
        self._stop_counts[rows] = np.array([*map(len, stops)])[kinds]
        width = max(map(len, stops))
        if (missing := width - self.stop_ids.shape[1]) > 0:
            self.stop_ids = np.pad(self.stop_ids, ((0, 0), (0, missing)), constant_values=-1)
        padded = np.full((len(stops), width), -1, np.int32)
        for out, stop_ids in zip(padded, stops, strict=True):
            out[: len(stop_ids)] = stop_ids
        self.stop_ids[rows, :width] = padded[kinds]
