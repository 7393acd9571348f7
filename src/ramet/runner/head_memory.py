"""Loads an EAGLE-3 head, and says what it adds to the memory plan."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from ramet.api.errors import ModelError
from ramet.api.speculation import SpeculativeConfig
from ramet.kernels.attention import choose_tiling
from ramet.kernels.kv_cache import LayerCache, allocate_cache
from ramet.models.checkpoint import locate
from ramet.models.eagle import EagleHead
from ramet.models.eagle_checkpoint import PICKLED_WEIGHTS, read_eagle
from ramet.models.places import Allocate, Precision
from ramet.models.positions import TRY_TRANSFORMERS
from ramet.models.spec import ModelSpec
from ramet.runner.graphs import graph_sizes
from ramet.runner.memory_plan import GRAPH_BYTES_PER_LAYER, Sizes
from ramet.runner.region import Region


@dataclass(frozen=True, slots=True)
class HeadBuffers:
    states: Tensor  # [slots + 1, hidden]: each cached token's fused state, then one for padding.
    cache: LayerCache  # The target's slots, then as many for each row as a draft has tokens.
    taps: dict[int, Tensor]  # By the target's layer: [step tokens, its hidden size]
    part_values: Tensor
    part_weights: Tensor


class HeadMemory:
    def __init__(
        self,
        config: SpeculativeConfig,
        target: ModelSpec,
        precision: Precision,
        sizes: Sizes,
        device: torch.device,
    ) -> None:
        assert config.model
        self._name, self.depth = config.model, config.num_speculative_tokens
        self._precision, self._sizes, self._device = precision, sizes, device
        with self._naming_the_head():
            folder = locate(config.model, config.revision, also=[PICKLED_WEIGHTS])
            self._checkpoint = read_eagle(folder, target)
        self._spec, layer = self._checkpoint.spec, self._checkpoint.spec.layer
        like = torch.empty(0, dtype=precision.activations, device=device)
        self.tiling = choose_tiling(like, layer.heads, layer.kv_heads, layer.head_dim)

        weights, few, many = Region(device), Region(device), Region(device)
        EagleHead(self._spec, precision.activations, like, weights.allocate)
        self.buffers(1024, few.allocate)
        self.buffers(2048, many.allocate)
        self.weight_bytes, self.token_bytes = weights.used, -(-(many.used - few.used) // 1024)
        self.working_bytes = 2 * few.used - many.used + self._passing_bytes()

    def load(self, target_embedding: Tensor, allocate: Allocate) -> EagleHead:
        head = EagleHead(self._spec, self._precision.activations, target_embedding, allocate)
        with self._naming_the_head():
            head.load(self._checkpoint)
        return head

    def buffers(self, slots: int, allocate: Allocate) -> HeadBuffers:
        spec, layer, sizes = self._spec, self._spec.layer, self._sizes
        dtype, parts = self._precision.activations, (self.tiling.max_parts, layer.heads)
        shape = (1, slots + sizes.rows * self.depth, layer.kv_heads, layer.head_dim)
        tapped = (sizes.step_tokens, spec.target_hidden_size)
        return HeadBuffers(
            allocate((slots + 1, layer.hidden_size), dtype),
            allocate_cache(shape, self._precision.cache, allocate)[0],
            {tap: allocate(tapped, dtype) for tap in sorted({*spec.taps})},
            allocate((*parts, layer.head_dim), dtype),
            allocate(parts, torch.float32),
        )

    def _passing_bytes(self) -> int:
        """An upper bound on activations, tables and graphs, with the memory plan's slack."""
        spec, layer, sizes = self._spec, self._spec.layer, self._sizes
        attention = (2 * layer.heads + 2 * layer.kv_heads) * layer.head_dim
        stored = 3 * len(spec.taps) * spec.target_hidden_size + 7 * layer.hidden_size + attention
        values = sizes.step_tokens * stored + sizes.rows * 3 * layer.mlp_size
        logits = min(sizes.rows, sizes.logit_rows) * spec.draft_vocab_size
        activations = 2 * ((values + logits) * self._precision.activations.itemsize + 4 * logits)
        tables = 4 * (sizes.max_model_len * layer.head_dim + 16 * sizes.rows * (self.depth + 1))
        layers = len(graph_sizes(sizes.step_tokens)) + self.depth * len(graph_sizes(sizes.rows))
        return activations + tables + 2 * layers * GRAPH_BYTES_PER_LAYER

    @contextmanager
    def _naming_the_head(self) -> Iterator[None]:
        try:
            yield
        except ModelError as error:
            cause = str(error).removesuffix(TRY_TRANSFORMERS)  # Which runs no head.
            raise ModelError(f"cannot draft with {self._name}: {cause}") from error
