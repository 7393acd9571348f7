"""Owns a model, or one rank's part of it, on one device, and runs plans on it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from ramet.api.lifecycle import MemoryTag
from ramet.api.options import EngineOptions
from ramet.kernels.attention import choose_tiling
from ramet.models.checkpoint import locate
from ramet.models.sharding import Shard
from ramet.runner import memory_plan
from ramet.runner.assembly import Assembly
from ramet.runner.device import Mark, Queue, choose_device
from ramet.runner.forward import Forward
from ramet.runner.graphs import graph_sizes
from ramet.runner.head import HeadRunner
from ramet.runner.head_memory import HeadMemory
from ramet.runner.host_weights import HostWeights
from ramet.runner.readout import PendingResult, Readout
from ramet.runner.region import Region, Scratch
from ramet.runner.row_settings import RowSettings
from ramet.runner.step_state import StepState
from ramet.scheduler.plan import Plan, TokenMasks


@dataclass(frozen=True, slots=True)
class Launched:
    """A forward pass that the device has been given."""

    started: Mark
    states: Tensor  # [reads, hidden], valid until the next pass.


class Runner:
    def __init__(
        self,
        options: EngineOptions,
        folder: Path,
        shard: Shard | None = None,
        least_over_ranks: Callable[[int], int] = int,
    ) -> None:
        self.device = choose_device(options.device)
        self._queue = Queue(self.device)
        self._on_host: dict[Region, Tensor] = {}  # Weights, while they are asleep.
        self._host_weights: HostWeights | None = None
        self.head: HeadRunner | None = None
        self._regions: dict[MemoryTag, list[Region]] = {"weights": [], "kv_cache": []}
        try:
            with self._queue.active():
                self._set_up(options, folder, shard or Shard(), least_over_ranks)
        except BaseException:  # A notebook keeps the traceback, and with it this object.
            self._free()
            raise

    def _set_up(
        self, options: EngineOptions, folder: Path, shard: Shard, least: Callable[[int], int]
    ) -> None:
        device, assembly = self.device, Assembly(options, folder, shard, self.device)
        spec, precision, on_gpu = assembly.spec, assembly.precision, device.type == "cuda"
        dtype, sizes = precision.activations, memory_plan.choose_sizes(options, spec, device)
        like = torch.empty(0, dtype=dtype, device=device)
        self.tiling = choose_tiling(like, spec.heads, spec.kv_heads, spec.head_dim)
        captured = on_gpu and spec.fits_graphs and not options.enforce_eager
        graphs = graph_sizes(sizes.step_tokens) if captured else []

        weight_count, cache_count = Region(device), Region(device)
        assembly.weights(weight_count.allocate)
        assembly.cache(1024, cache_count.allocate)
        working = memory_plan.working_bytes(
            spec, sizes, self.tiling, dtype, len(graphs), options.max_logprobs
        )
        if options.tensor_parallel_size > 1:
            working += memory_plan.COLLECTIVE_BYTES
        token_bytes, weight_bytes = cache_count.used // 1024, weight_count.used
        head_memory = None
        if (config := options.speculative_config) and config.method == "eagle3":
            head_memory = HeadMemory(config, spec, precision, sizes, device)
            token_bytes += head_memory.token_bytes
            weight_bytes += head_memory.weight_bytes
            working += head_memory.working_bytes
        slots = least(
            memory_plan.choose_cache_tokens(
                options,
                device,
                sizes,
                token_bytes=token_bytes,
                weight_bytes=weight_bytes,
                working=working,
            )
        )
        self.sizes = sizes = replace(sizes, max_model_len=min(sizes.max_model_len, slots))
        tokenizer = self.tokenizer_folder = (
            locate(options.tokenizer, weights=False) if options.tokenizer else folder
        )
        self.limits = assembly.limits(sizes.max_model_len, slots, tokenizer)

        self._weight_region, scratch = Region(device, weight_count.used), Scratch(device)
        # Sleep has nowhere to move a CPU's weights.
        self._regions = {"weights": [self._weight_region] * on_gpu, "kv_cache": scratch.regions}
        self._weight_region.use_huge_pages()
        weights = assembly.weights(self._weight_region.allocate)
        if not on_gpu:
            self._host_weights = HostWeights(weights, self._weight_region)
        self._ledger = assembly.load(weights)

        model = assembly.model(weights, assembly.cache(slots, scratch.allocate))
        if self._host_weights:
            self._ledger.on_write = self._host_weights.note_written
            self._host_weights.pack()
        queue = self._queue
        draft_tiling = head_memory.tiling if head_memory else self.tiling
        self._state = StepState(sizes, self.tiling, draft_tiling, queue, scratch.allocate)
        self._settings = RowSettings(sizes.rows, self.limits, queue, options.seed, scratch.allocate)
        logits = scratch.allocate((2, sizes.logit_rows, spec.output_size), torch.float32)
        if head_memory:
            self._regions["weights"].append(region := Region(device, head_memory.weight_bytes))
            self.head = HeadRunner(
                head_memory.load(weights.embedding, region.allocate), model, head_memory,
                head_memory.buffers(slots, scratch.allocate),
                self._state, self._settings, queue, logits[0],
            )  # fmt: skip
        self._forward = Forward(
            model, spec, self._state, self.tiling, dtype, scratch.allocate, self.head
        )
        self._readout = Readout(
            model, self._state, self._settings, queue, logits, options.logprobs_mode
        )
        # The step on the device is all padding so far, so these write nothing to the cache.
        if on_gpu:
            self._readout.warm_up(self._forward(sizes.step_tokens, sizes.step_tokens))
            if self.head:
                self.head.warm_up()
        if graphs:
            self._forward.capture(graphs)

    def forward(self, plan: Plan) -> Launched:
        with self._queue.active():
            if self._host_weights:
                self._host_weights.pack()
            changes = self._state.changes(plan, self._settings.admit(plan.admissions))
            started = self._queue.mark()  # Only now, or an idle device's wait would count.
            self._state.send(changes)
            return Launched(
                started, self._forward(len(plan.token_ids), int(plan.read_counts.sum()))
            )

    def sample(
        self, plan: Plan, launched: Launched, masks: TokenMasks | None = None
    ) -> PendingResult:
        with self._queue.active():
            return self._readout(launched.states, plan.draws, plan.probes, masks, launched.started)

    def check_ranks(self) -> None:
        """Raise if the last result cannot be trusted, because another rank died."""

    def drain(self) -> None:
        self._queue.drain()

    @property
    def weights_are_whole(self) -> bool:
        return self._ledger.whole

    def check_weight(self, name: str, tensor: Tensor) -> None:
        self._ledger.check(name, tensor)

    def begin_update(self) -> None:
        self._queue.drain()
        self._ledger.begin()

    def write_weight(self, name: str, tensor: Tensor) -> None:
        """On the caller's stream, which is where the tensor is made and will be overwritten."""
        with self._queue.on_device():
            self._ledger.write(name, tensor)

    def await_writes(self) -> None:
        self._queue.drain_device()

    def finish_update(self) -> None:
        self._ledger.finish()

    def sleep(self, tags: list[MemoryTag], keep_weights: bool) -> None:
        """Give back the memory of `tags`, which must be awake."""
        with self._queue.active():
            if not keep_weights:
                self._ledger.discard()
                self._on_host.pop(self._weight_region, None)
                if self._host_weights:
                    self._host_weights.discard()
            for region in self._regions["weights"] if "weights" in tags else ():
                # No update brings a head's weights, so those are always kept.
                if region is not self._weight_region or self._ledger.whole:
                    self._on_host[region] = region.bytes.to("cpu", copy=True)
            self._unmap(tags)

    def wake_up(self, tag: MemoryTag) -> None:
        with self._queue.active():
            self._queue.empty_cache()  # A trainer in this process may have left memory there.
            for region in self._regions[tag]:
                region.map()
                if region in self._on_host:
                    region.bytes.copy_(self._on_host[region])
                    del self._on_host[region]  # Only now, so that a failed wake can be repeated.
            if tag == "kv_cache":
                self._state.clear()
            self._queue.drain()

    def close(self) -> None:
        self._queue.drain()
        del self._forward, self._readout, self._state, self._settings
        self.head = None
        self._free()

    def _free(self) -> None:
        self._on_host.clear()
        if self._host_weights:
            self._host_weights.discard()
        self._unmap(list(self._regions))

    def _unmap(self, tags: list[MemoryTag]) -> None:
        for tag in tags:
            for region in self._regions[tag]:
                region.unmap()
        self._queue.empty_cache()
