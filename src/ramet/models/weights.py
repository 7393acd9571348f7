"""A decoder's tensors, under the names that checkpoints give them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor

from ramet.kernels.cpu_linear import Packable
from ramet.kernels.experts import Experts
from ramet.kernels.linear import Linear
from ramet.kernels.norm import Norm
from ramet.kernels.routing import Router
from ramet.models.naming import Naming
from ramet.models.places import Axis, Place, Places, Precision
from ramet.models.sharding import Shard
from ramet.models.spec import ModelSpec

EMBEDDING_NAME, OUTPUT_NAME = "model.embed_tokens.weight", "lm_head.weight"
CLASSES_NAME = "score.weight"


@dataclass(frozen=True, slots=True)
class DenseMlp:
    gate_and_up: Linear
    down: Linear


@dataclass(frozen=True, slots=True)
class SparseMlp:
    router: Router
    experts: Experts


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Norm
    qkv: Linear
    head_norms: tuple[Norm, Norm] | None
    attention_output: Linear
    mlp_norm: Norm
    mlp: DenseMlp | SparseMlp


class Weights:
    """What every model's have."""

    places: dict[str, Place]
    embedding: Tensor  # [vocabulary, hidden]
    output: Tensor  # [outputs, hidden]
    packable: Sequence[Packable] = ()  # Nothing else reads their matrices.

    @cached_property
    def packable_output(self) -> Packable:
        return Packable(self.output)


class OwnWeights(Weights):
    def __init__(self, spec: ModelSpec, shard: Shard, precision: Precision, places: Places) -> None:
        self._spec, self._shard, self._places = spec, shard, places
        self._dtype, self.places = precision.activations, places.by_name
        self.packable: list[Packable] = []
        table = (spec.vocab_size, spec.hidden_size)
        if spec.tied_embeddings:
            self.output = self.embedding = places.whole(EMBEDDING_NAME, table, precision.output)
        else:
            name = CLASSES_NAME if spec.classes else OUTPUT_NAME
            self.output = places.whole(name, (spec.output_size, table[1]), precision.output)
            self.embedding = places.whole(EMBEDDING_NAME, table, self._dtype)
            self.packable.append(self.packable_output)
        self.layers = [self._layer(index) for index in range(spec.layers)]
        self.final_norm = self._norm("model.norm", spec.hidden_size)

    def _layer(self, index: int) -> Layer:
        spec, traits, shard = self._spec, self._spec.traits, self._shard
        hidden, prefix = Axis.whole(spec.hidden_size), f"model.layers.{index}."
        queries = Axis(spec.heads * spec.head_dim, shard.part(spec.heads, spec.head_dim))
        keys = Axis(spec.kv_heads * spec.head_dim, shard.part(spec.kv_heads, spec.head_dim))
        attention, linear, head_norms = prefix + "self_attn.", self._linear, None
        if traits.head_norms:
            query_norm = self._norm(attention + "q_norm", spec.head_dim)
            head_norms = query_norm, self._norm(attention + "k_norm", spec.head_dim)
        qkv = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        return Layer(
            self._norm(prefix + "input_layernorm", spec.hidden_size),
            linear(attention, qkv, hidden, traits.qkv_bias),
            head_norms,
            linear(attention, {"o_proj": hidden}, queries, traits.output_bias),
            self._norm(prefix + "post_attention_layernorm", spec.hidden_size),
            self._mlp(index, prefix + "mlp."),
        )

    def _mlp(self, index: int, prefix: str) -> DenseMlp | SparseMlp:
        spec, mixture, places = self._spec, self._spec.traits.mixture, self._places
        if mixture is None or index not in mixture.layers:
            hidden, biased = Axis.whole(spec.hidden_size), spec.traits.mlp_bias
            inner = Axis(spec.mlp_size, self._shard.part(spec.mlp_size))
            return DenseMlp(
                self._linear(prefix, {"gate_proj": inner, "up_proj": inner}, hidden, biased),
                self._linear(prefix, {"down_proj": hidden}, inner, biased),
            )
        total, held = mixture.experts, range(mixture.experts)
        if spec.expert_parallel:
            held, inner = held[self._shard.part(total)], Axis.whole(mixture.width)
        else:
            inner = Axis(mixture.width, self._shard.part(mixture.width))
        gate = places.whole(prefix + "gate.weight", (total, spec.hidden_size), self._dtype)
        return SparseMlp(
            Router(gate, mixture.choices, mixture.renormalise),
            places.experts(prefix + "experts.", total, held, spec.hidden_size, inner),
        )

    def _linear(self, prefix: str, parts: dict[str, Axis], inputs: Axis, biased: bool) -> Linear:
        linear = self._places.linear(prefix, parts, inputs, biased)
        if linear.weight.scales is not None or not linear.weight.values.is_cpu:
            return linear
        self.packable.append(packable := Packable(linear.weight.values))
        return replace(linear, packable=packable)

    def _norm(self, name: str, width: int) -> Norm:
        return self._places.norm(name, width, self._spec.norm_epsilon)


def own_naming(spec: ModelSpec) -> Naming:
    mixture = spec.traits.mixture
    return Naming(
        rename=lambda name: name.replace(".block_sparse_moe.", ".mlp."),
        tied={OUTPUT_NAME: EMBEDDING_NAME} if spec.tied_embeddings else {},
        experts=mixture.experts if mixture else 0,
    )
