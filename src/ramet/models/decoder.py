"""The decoder that Llama, Mistral, Qwen2 and Qwen3 share."""

import torch
from torch import Tensor

from ramet.kernels.attention import Attend
from ramet.kernels.linear import add_projection, project, project_gated
from ramet.kernels.norm import rms_norm
from ramet.kernels.rotary import Placement, rotate_and_store
from ramet.models.spec import ModelSpec
from ramet.models.weights import Weights


class Decoder:
    """In two halves: the body for every token, and the tail only for positions that are read."""

    def __init__(self, spec: ModelSpec, weights: Weights, cache: Tensor) -> None:
        self._spec = spec
        self._weights = weights
        self._cache = cache.unbind()  # [layers] of [slots, kv_heads, 2, head_dim]

    def body(
        self,
        token_ids: Tensor,  # [tokens]
        placement: Placement,
        attend: Attend,
        residual: Tensor,  # [tokens, hidden], written.
        queries: Tensor,  # [tokens, heads, head_dim], written.
    ) -> None:
        """Store every layer's keys and values, and leave the last layer's inputs."""
        residual.copy_(self._weights.embedding.index_select(0, token_ids))
        for index, layer in enumerate(self._weights.layers):
            qkv = project(rms_norm(residual, layer.attention_norm), layer.qkv)
            rotate_and_store(qkv, layer.head_norms, placement, self._cache[index], queries)
            if index < self._spec.layers - 1:
                self._finish_layer(index, residual, queries, attend)

    def tail(self, residual: Tensor, queries: Tensor, attend: Attend) -> Tensor:
        """From some rows of what the body left to their final states. `residual` is overwritten."""
        self._finish_layer(self._spec.layers - 1, residual, queries, attend)
        return rms_norm(residual, self._weights.final_norm)

    def logits(self, states: Tensor, out: Tensor) -> None:
        """Write float32 logits, never rounded to 16 bits on the way."""
        output = self._weights.output
        if output.dtype == torch.float32:
            torch.mm(states.float(), output.T, out=out)
        else:
            torch.mm(states, output.T, out_dtype=torch.float32, out=out)

    def _finish_layer(self, index: int, residual: Tensor, queries: Tensor, attend: Attend) -> None:
        layer = self._weights.layers[index]
        attended = attend(queries, self._cache[index], self._spec.windows[index])
        add_projection(residual, attended.flatten(1), layer.attention_output)
        hidden = project_gated(rms_norm(residual, layer.mlp_norm), layer.gate_and_up)
        add_projection(residual, hidden, layer.down)
