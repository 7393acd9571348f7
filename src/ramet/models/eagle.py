"""An EAGLE-3 head: one layer that reads a token beside the state of the position before it."""

import torch
from torch import Tensor

from ramet.kernels.attention import Attend
from ramet.kernels.attention_work import AttentionRule
from ramet.kernels.kv_cache import LayerCache
from ramet.kernels.linear import add_projection, project, project_gated
from ramet.kernels.norm import Norm, add_and_norm
from ramet.kernels.product import Product
from ramet.kernels.quantization import Rows
from ramet.kernels.rotary import Placement, rotate_and_store
from ramet.models.eagle_checkpoint import EMBEDDING, LAYER, EagleCheckpoint, EagleSpec
from ramet.models.ledger import WeightLedger
from ramet.models.places import Allocate, Axis, Places, Precision


class EagleHead:
    """Never quantised or sharded: it is small, and its inputs have a residual's outliers."""

    def __init__(
        self, spec: EagleSpec, dtype: torch.dtype, target_embedding: Tensor, allocate: Allocate
    ) -> None:
        self.spec, self._dtype, layer, traits = spec, dtype, spec.layer, spec.layer.traits
        places = self._places = Places(Precision(dtype, dtype, dtype, dtype), allocate)
        width, tapped = layer.hidden_size, len(spec.taps) * spec.target_hidden_size
        hidden, inner = Axis.whole(width), Axis.whole(layer.mlp_size)
        queries, keys = (Axis.whole(n * layer.head_dim) for n in (layer.heads, layer.kv_heads))
        attention, mlp = LAYER + "self_attn.", LAYER + "mlp."

        def norm(name: str, size: int = width) -> Norm:
            return places.norm(name, size, layer.norm_epsilon)

        self._embedding = target_embedding
        if spec.has_embedding:
            self._embedding = places.whole(EMBEDDING, (layer.vocab_size, width), dtype)
        self._joint_norm = norm("input_norm", tapped) if spec.norm_before_fc else None
        self._tap_norms = [
            norm(f"fc_norm.{index}", spec.target_hidden_size)
            for index in range(len(spec.taps) if spec.fc_norm else 0)
        ]
        self._fc = places.linear("", {"fc": hidden}, Axis.whole(tapped), False)
        self._token_norm = norm(LAYER + "input_layernorm")
        self._hidden_norm = norm(LAYER + "hidden_norm")
        qkv = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        self._qkv = places.linear(attention, qkv, Axis.whole(2 * width), traits.qkv_bias)
        self._head_norms = None
        if traits.head_norms:
            query_norm = norm(attention + "q_norm", layer.head_dim)
            self._head_norms = query_norm, norm(attention + "k_norm", layer.head_dim)
        self._mix = places.linear(attention, {"o_proj": hidden}, queries, traits.output_bias)
        self._mlp_norm = norm(LAYER + "post_attention_layernorm")
        both = {"gate_proj": inner, "up_proj": inner}
        self._gate_and_up = places.linear(mlp, both, hidden, traits.mlp_bias)
        self._down = places.linear(mlp, {"down_proj": hidden}, inner, traits.mlp_bias)
        self._final_norm = norm("norm")
        vocabulary = Axis.whole(spec.draft_vocab_size)
        if spec.has_output:
            self._output = places.linear("", {"lm_head": vocabulary}, hidden, False)
        self._target_ids = allocate((spec.draft_vocab_size,), torch.int64)

    def load(self, checkpoint: EagleCheckpoint) -> None:
        ledger = WeightLedger(self._places.by_name)
        for name, tensor in checkpoint.weights.items():
            ledger.write(name, tensor)
        ledger.finish()
        self._target_ids.copy_(checkpoint.target_ids)

    def fuse(self, taps: list[Tensor]) -> Tensor:
        """From the target's tapped residuals to the head's state of those positions."""
        joined = torch.cat(taps, dim=1)
        if self._joint_norm:
            joined = self._normed(joined, self._joint_norm)
        if self._tap_norms:
            each = zip(joined.chunk(len(taps), dim=1), self._tap_norms, strict=True)
            joined = torch.cat([self._normed(tap.contiguous(), norm) for tap, norm in each], dim=1)
        return project(Rows(joined), self._fc)

    def store(
        self, token_ids: Tensor, states: Tensor, placement: Placement, cache: LayerCache
    ) -> tuple[Tensor, Tensor]:
        """Keep the keys and values of tokens that follow `states`. Returns `finish`'s inputs."""
        embedded = self._embedding.index_select(0, token_ids).to(self._dtype)
        normed, layer = self._normed(states, self._hidden_norm), self.spec.layer
        joined = torch.cat([self._normed(embedded, self._token_norm), normed], dim=1)
        qkv = project(Rows(joined), self._qkv)
        queries = qkv.new_empty(len(qkv), layer.heads, layer.head_dim)
        rotate_and_store(Product(qkv), self._head_norms, None, placement, cache, queries)
        return normed if self.spec.norm_before_residual else states, queries

    def finish(
        self, residual: Tensor, queries: Tensor, attend: Attend, cache: LayerCache
    ) -> tuple[Tensor, Tensor]:
        """The states for `logits`, and those for the next pass. `residual` is overwritten."""
        attended = attend(queries, cache, AttentionRule(self.spec.window)).flatten(1)
        pending = add_projection(residual, Rows(attended), self._mix)
        normed = add_and_norm(residual, pending, self._mlp_norm, self._dtype)
        pending = add_projection(residual, project_gated(normed, self._gate_and_up), self._down)
        final = add_and_norm(residual, pending, self._final_norm, self._dtype).values
        return final, final if self.spec.norm_output else residual

    def logits(self, states: Tensor, out: Tensor) -> None:
        """Write the columns of `out`, by the target's ids, that the draft vocabulary has."""
        out.index_copy_(1, self._target_ids, project(Rows(states), self._output).float())

    def _normed(self, x: Tensor, norm: Norm) -> Tensor:
        return add_and_norm(x, None, norm, self._dtype).values
