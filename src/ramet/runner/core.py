"""Owns a model on one device, and runs plans on it."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from ramet.api.messages import EngineLimits
from ramet.api.options import EngineOptions
from ramet.kernels.attention import choose_tiling
from ramet.models.checkpoint import read_weights
from ramet.models.decoder import Decoder
from ramet.models.spec import ModelSpec
from ramet.models.weights import Weights
from ramet.runner import memory_plan
from ramet.runner.device import Mark, Queue, choose_device, choose_dtype
from ramet.runner.forward import Forward
from ramet.runner.graphs import graph_sizes
from ramet.runner.readout import PendingResult, Readout
from ramet.runner.region import Region
from ramet.runner.row_settings import RowSettings
from ramet.runner.step_state import StepState
from ramet.scheduler.plan import Plan


@dataclass(frozen=True, slots=True)
class Launched:
    """A forward pass that the device has been given."""

    started: Mark
    states: Tensor  # [reads, hidden], valid until the next pass.


class Runner:
    def __init__(self, options: EngineOptions, spec: ModelSpec, weight_files: list[Path]) -> None:
        device = choose_device(options.device)
        self.on_gpu = device.type == "cuda"
        self.dtype = choose_dtype(options.dtype, spec.checkpoint_dtype, device)
        self._queue = Queue(device)
        with self._queue.active():
            self._set_up(options, spec, weight_files, device)

    def _set_up(
        self, options: EngineOptions, spec: ModelSpec, files: list[Path], device: torch.device
    ) -> None:
        dtype, sizes = self.dtype, memory_plan.choose_sizes(options, spec, device)
        like = torch.empty(0, dtype=dtype, device=device)
        self.tiling = choose_tiling(like, spec.heads, spec.kv_heads, spec.head_dim)
        use_graphs = self.on_gpu and not options.enforce_eager
        graphs = graph_sizes(sizes.step_tokens) if use_graphs else []
        # A CPU has no product of 16-bit inputs with a float32 result.
        output_dtype = dtype if self.on_gpu else torch.float32

        counter = Region(device)
        Weights(spec, dtype, output_dtype, counter.allocate)
        token_bytes = spec.layers * spec.kv_heads * 2 * spec.head_dim * dtype.itemsize
        slots = memory_plan.choose_cache_tokens(
            options, device, sizes, token_bytes=token_bytes, weight_bytes=counter.used,
            working=memory_plan.working_bytes(spec, sizes, self.tiling, dtype, len(graphs)),
        )  # fmt: skip
        self.sizes = sizes = replace(sizes, max_model_len=min(sizes.max_model_len, slots))
        self.limits = EngineLimits(
            spec.vocab_size, sizes.max_model_len, slots, options.max_logprobs, spec.eos_token_ids
        )

        self._regions = Region(device, counter.used), Region(device, slots * token_bytes)
        weights = Weights(spec, dtype, output_dtype, self._regions[0].allocate)
        weights.load(read_weights(files))
        cache = self._regions[1].allocate(
            (spec.layers, slots, spec.kv_heads, 2, spec.head_dim), dtype
        )
        model = Decoder(spec, weights, cache)
        self._state = StepState(sizes, self.tiling, self._queue)
        self._settings = RowSettings(sizes.rows, self.limits, self._queue, options.seed)
        self._forward = Forward(model, spec, self._state, self.tiling, dtype)
        self._readout = Readout(model, self._state, self._settings, self._queue, sizes.logit_rows)
        if self.on_gpu:
            # The step on the device is all padding so far, so these write nothing to the cache.
            self._readout.warm_up(self._forward(sizes.step_tokens, sizes.step_tokens))
        if graphs:
            self._forward.capture(graphs)

    def forward(self, plan: Plan) -> Launched:
        with self._queue.active():
            started = self._queue.mark()
            self._state.send(plan, self._settings.admit(plan.admissions))
            return Launched(
                started, self._forward(len(plan.token_ids), int(plan.read_counts.sum()))
            )

    def sample(self, plan: Plan, launched: Launched) -> PendingResult:
        with self._queue.active():
            return self._readout(launched.states, plan.draws, plan.probes, launched.started)

    def drain(self) -> None:
        self._queue.drain()

    def close(self) -> None:
        self.drain()
        del self._forward, self._readout, self._state, self._settings
        for region in self._regions:
            region.close()
        del self._regions
        if self.on_gpu:
            torch.cuda.empty_cache()
