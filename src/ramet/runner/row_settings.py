"""Turns admitted requests' sampling parameters into their rows' state on the device."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ramet.api.messages import EngineLimits, Ints, distinct_params
from ramet.api.sampling import SamplingParams
from ramet.kernels.row_state import FIELDS, GENERATED, IN_PROMPT, ROW_STATE, STOPS
from ramet.kernels.sampling import mix
from ramet.models.places import Allocate
from ramet.runner.device import Queue
from ramet.scheduler.plan import Admission

GREEDY_BELOW = 1e-5
MAX_BIAS = 100.0
ALWAYS = np.iinfo(np.int64).max


class RowSettings:
    def __init__(
        self, rows: int, limits: EngineLimits, queue: Queue, seed: int | None, allocate: Allocate
    ) -> None:
        self._limits, self._queue = limits, queue
        self._engine_key = int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])
        # A row of either is written, and read, only for a request that needs it.
        self.marks = allocate((rows, limits.vocab_size), torch.int32)
        self.biases = allocate((rows, limits.vocab_size), torch.float32)
        self.divisors = np.ones(rows, np.float32)  # Each row's temperature; 1 if it is greedy.
        self._penalised_draws = np.zeros(rows, np.int64)  # Still to come.
        self._truncated = np.zeros(rows, np.bool_)

    def admit(self, admissions: list[Admission]) -> Ints:
        """Prepare the rows' tables, and return their states as [admissions, FIELDS] words."""
        if not admissions:
            return np.empty((0, FIELDS), np.int32)
        requests = [admission.request for admission in admissions]
        distinct, kinds = distinct_params(requests)
        states = np.array([*map(self._shared_state, distinct)], ROW_STATE)[kinds]
        seeded = np.array([params.seed is not None for params in distinct])[kinds]
        rows, lengths, newest, prompts, ids, samples = np.array([
            [admission.row for admission in admissions],
            [len(admission.tokens) for admission in admissions],
            [admission.tokens.item(-1) for admission in admissions],
            [len(request.prompt) for request in requests],
            [request.request_id for request in requests],
            [request.sample_index for request in requests],
        ])  # fmt: skip

        states["newest_position"], states["newest_token"] = lengths - 1, newest
        keys = mix(states["key"], np.zeros_like(ids))
        indices: Any = np.where(seeded, samples, ids)
        states["key"] = mix(keys, indices)
        first_stops: Ints = prompts + states["first_stop_position"]
        first_stops = np.minimum(first_stops, self._limits.max_model_len)
        penalised, biased = states["has_marks"] > 0, states["has_biases"] > 0
        states["first_stop_position"] = first_stops
        states["has_marks"] |= first_stops > lengths
        self._penalised_draws[rows] = np.where(penalised | biased, ALWAYS, first_stops - lengths)
        sampled = states["temperature"] > 0
        self.divisors[rows] = np.where(sampled, states["temperature"], 1)
        cuts = (states["top_k"] > 0) | (states["top_p"] < 1) | (states["min_p"] > 0)
        self._truncated[rows] = sampled & cuts
        for at in states["has_marks"].nonzero()[0].tolist():
            self._write_marks(admissions[at], distinct[kinds[at]], penalised[at])
        for at in biased.nonzero()[0].tolist():
            self._write_biases(admissions[at].row, distinct[kinds[at]])
        return states.view(np.int32).reshape(-1, FIELDS)

    def take_draw(self, rows: Ints) -> tuple[bool, bool]:
        """Count one draw for each row. Returns whether any needs penalties, and any truncation."""
        penalised = bool((self._penalised_draws[rows] > 0).any())
        if penalised:
            self._penalised_draws[rows] -= 1
        return penalised, bool(self._truncated[rows].any())

    def _shared_state(self, params: SamplingParams) -> tuple[float, ...]:
        """A row's state for an empty prompt, with the seed for its key."""
        seed = self._engine_key if params.seed is None else params.seed % 2**64
        temperature = params.temperature if params.temperature >= GREEDY_BELOW else 0.0
        top_k = params.top_k if 0 < params.top_k < self._limits.vocab_size else 0
        penalties = (params.repetition_penalty, params.frequency_penalty, params.presence_penalty)
        return (
            0, 0, seed, temperature, params.top_p, params.min_p, top_k, *penalties,
            min(params.min_tokens, self._limits.max_model_len), penalties != (1, 0, 0),
            bool(params.logit_bias or params.allowed_token_ids),
        )  # fmt: skip

    def _write_marks(self, admission: Admission, params: SamplingParams, counted: bool) -> None:
        prompt = admission.request.prompt
        groups = [(np.unique([*self._limits.eos_token_ids, *params.stop_token_ids]), STOPS)]
        if counted:
            groups += [(np.unique(prompt), IN_PROMPT), (admission.tokens[len(prompt) :], GENERATED)]
        marks = np.concatenate([np.full(len(ids), mark, np.int32) for ids, mark in groups])
        token_ids = np.concatenate([ids for ids, _ in groups])
        self._add(self.marks[admission.row].zero_(), token_ids, marks)

    def _write_biases(self, row: int, params: SamplingParams) -> None:
        biases = self.biases[row].fill_(-torch.inf if params.allowed_token_ids else 0.0)
        if params.allowed_token_ids:
            biases.index_fill_(0, self._queue.upload(np.array(params.allowed_token_ids)), 0.0)
        if params.logit_bias:
            values = np.clip([*params.logit_bias.values()], -MAX_BIAS, MAX_BIAS).astype(np.float32)
            self._add(biases, np.array([*params.logit_bias]), values)

    def _add(self, target: Tensor, token_ids: Ints, values: NDArray[np.generic]) -> None:
        target.index_add_(
            0, self._queue.upload(token_ids.astype(np.int64)), self._queue.upload(values)
        )
