"""What the runner needs of a model, and the decoder that all of Ramet's own families share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch
from torch import Tensor

from ramet.kernels.attention import Attend
from ramet.kernels.attention_work import AttentionRule
from ramet.kernels.cpu_linear import multiply_packable
from ramet.kernels.experts import mix
from ramet.kernels.kv_cache import LayerCache
from ramet.kernels.linear import Linear, add_projection, project, project_gated
from ramet.kernels.norm import add_and_norm
from ramet.kernels.product import Product
from ramet.kernels.qkv import project_and_store
from ramet.kernels.quantization import Rows, convert
from ramet.kernels.rotary import Placement, SteadyKeys
from ramet.kernels.routing import route
from ramet.models.sharding import Shard
from ramet.models.spec import ModelSpec
from ramet.models.weights import Layer, OwnWeights, SparseMlp, Weights

# A channel that RoPE turns by less than a radian over this many positions counts as steady.
STEADY_POSITIONS = 2048


class Decoder(ABC):
    """In two halves: the body for every token, and the tail only for positions that are read."""

    def __init__(self, weights: Weights) -> None:
        self._output = weights.packable_output

    @abstractmethod
    def body(
        self,
        token_ids: Tensor,  # [tokens]
        placement: Placement,
        attend: Attend,
        residual: Tensor,  # [tokens, hidden], written.
        queries: Tensor,  # [tokens, heads, head_dim], written.
        taps: Mapping[int, Tensor] | None = None,  # By layer, written: the residual that enters it.
        count: Tensor | None = None,  # [1] int32: the rows from here on are padding.
    ) -> None:
        """Store every layer's keys and values, and leave the last layer's inputs."""

    @abstractmethod
    def tail(
        self, residual: Tensor, queries: Tensor, attend: Attend, count: Tensor | None = None
    ) -> Tensor:
        """From some rows of what the body left to their final states. `residual` is overwritten."""

    def logits(self, states: Tensor, out: Tensor) -> None:
        """Write float32 logits, never rounded to 16 bits on the way."""
        output = self._output.matrix
        if output.is_cpu:
            out.copy_(multiply_packable(states.float(), self._output))
        elif output.dtype == torch.float32:
            torch.mm(states.float(), output.T, out=out)
        else:
            torch.mm(states, output.T, out_dtype=torch.float32, out=out)


class OwnDecoder(Decoder):
    """A `pending` product has yet to be added to the residual, which the next norm does."""

    def __init__(
        self,
        spec: ModelSpec,  # With this rank's sizes.
        shard: Shard,
        weights: OwnWeights,
        cache: list[LayerCache],
    ) -> None:
        super().__init__(weights)
        self._spec, self._shard, self._weights, self._cache = spec, shard, weights, cache
        self._first_steady = int((spec.rope_frequencies * STEADY_POSITIONS >= 1).sum())

    def body(
        self,
        token_ids: Tensor,
        placement: Placement,
        attend: Attend,
        residual: Tensor,
        queries: Tensor,
        taps: Mapping[int, Tensor] | None = None,
        count: Tensor | None = None,
    ) -> None:
        residual.copy_(self._weights.embedding.index_select(0, token_ids))
        pending = None
        for index, (layer, cache) in enumerate(zip(self._weights.layers, self._cache, strict=True)):
            normed = add_and_norm(residual, pending, layer.attention_norm, layer.qkv.takes)
            if taps and index in taps:
                taps[index].copy_(residual)
            steady = self._steady_keys(layer, cache)
            project_and_store(
                normed, layer.qkv, layer.head_norms, steady, placement, cache, queries
            )
            if index < self._spec.layers - 1:
                pending = self._finish_layer(index, residual, queries, attend, count)

    def tail(
        self, residual: Tensor, queries: Tensor, attend: Attend, count: Tensor | None = None
    ) -> Tensor:
        pending = self._finish_layer(self._spec.layers - 1, residual, queries, attend, count)
        return add_and_norm(residual, pending, self._weights.final_norm, residual.dtype).values

    def _finish_layer(
        self, index: int, residual: Tensor, queries: Tensor, attend: Attend, count: Tensor | None
    ) -> Product | None:
        layer, rule = self._weights.layers[index], AttentionRule(self._spec.windows[index])
        attended = attend(queries, self._cache[index], rule).flatten(1)
        output, mlp = layer.attention_output, layer.mlp
        pending = self._add(residual, convert(attended, output.takes), output)
        if isinstance(mlp, SparseMlp):
            x = add_and_norm(residual, pending, layer.mlp_norm, residual.dtype).values
            return self._summed(mix(x, route(x, mlp.router), mlp.experts, count))
        normed = add_and_norm(residual, pending, layer.mlp_norm, mlp.gate_and_up.takes)
        return self._add(residual, project_gated(normed, mlp.gate_and_up, mlp.down.takes), mlp.down)

    def _add(self, residual: Tensor, x: Rows, linear: Linear) -> Product | None:
        if self._shard.sum_over_ranks is None:
            return add_projection(residual, x, linear)
        return self._summed(project(x, linear))

    def _summed(self, part: Tensor) -> Product:
        if self._shard.sum_over_ranks is not None:
            self._shard.sum_over_ranks(part)
        return Product(part)

    def _steady_keys(self, layer: Layer, cache: LayerCache) -> SteadyKeys | None:
        if cache.scales is None or layer.qkv.bias is None or layer.head_norms:
            return None
        by_head = layer.qkv.bias.view(-1, self._spec.head_dim)
        return SteadyKeys(by_head[self._spec.heads :][: self._spec.kv_heads], self._first_steady)
