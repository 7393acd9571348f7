"""A decoder's tensors, and where each tensor of a checkpoint goes in them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ramet.api.errors import ModelError
from ramet.kernels.linear import Linear
from ramet.kernels.norm import Norm
from ramet.kernels.quantization import LARGEST, WIDTH_MULTIPLE, Rows, convert
from ramet.models.sharding import Shard
from ramet.models.spec import ModelSpec

Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]
EMBEDDING_NAME, OUTPUT_NAME = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True, slots=True)
class Precision:
    activations: torch.dtype
    products: torch.dtype  # Both sides of a layer's matrix products.
    output: torch.dtype  # The output layer's weights.
    cache: torch.dtype


@dataclass(frozen=True, slots=True)
class Place:
    """Where `part` of a checkpoint's tensor of `shape` is kept."""

    shape: tuple[int, ...]
    part: tuple[slice, ...]
    target: Rows
    dtype: torch.dtype  # What it is rounded to before any quantisation.

    def write(self, tensor: Tensor) -> None:
        values = self.target.values
        if self.target.scales is None:
            values.copy_(tensor[self.part].to(self.dtype))
        else:
            rounded = tensor[self.part].to(values.device, self.dtype).contiguous()
            convert(rounded, values.dtype, self.target)


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Norm
    qkv: Linear
    head_norms: tuple[Norm, Norm] | None
    attention_output: Linear
    mlp_norm: Norm
    gate_and_up: Linear
    down: Linear


@dataclass(frozen=True, slots=True)
class _Axis:
    """One side of a checkpoint's matrix, and this rank's part of it."""

    size: int
    part: slice

    @property
    def kept(self) -> int:
        return int(self.part.stop - self.part.start)


class Weights:
    def __init__(
        self, spec: ModelSpec, shard: Shard, precision: Precision, allocate: Allocate
    ) -> None:
        self._spec, self._shard, self._precision, self._allocate = spec, shard, precision, allocate
        self.places: dict[str, Place] = {}  # By Hugging Face name.
        table = (spec.vocab_size, spec.hidden_size)
        if spec.tied_embeddings:
            self.output = self.embedding = self._whole(EMBEDDING_NAME, table, precision.output)
        else:
            self.output = self._whole(OUTPUT_NAME, table, precision.output)
            self.embedding = self._whole(EMBEDDING_NAME, table, precision.activations)
        self.layers = [self._layer(f"model.layers.{index}.") for index in range(spec.layers)]
        self.final_norm = self._norm("model.norm", spec.hidden_size)

    def _layer(self, prefix: str) -> Layer:
        spec, traits, shard = self._spec, self._spec.traits, self._shard
        hidden = _Axis(spec.hidden_size, slice(0, spec.hidden_size))
        inner = _Axis(spec.mlp_size, shard.part(spec.mlp_size))
        queries = _Axis(spec.heads * spec.head_dim, shard.part(spec.heads, spec.head_dim))
        keys = _Axis(spec.kv_heads * spec.head_dim, shard.part(spec.kv_heads, spec.head_dim))
        attention, mlp = prefix + "self_attn.", prefix + "mlp."
        head_norms = None
        if traits.head_norms:
            query_norm = self._norm(attention + "q_norm", spec.head_dim)
            head_norms = query_norm, self._norm(attention + "k_norm", spec.head_dim)
        qkv = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        return Layer(
            self._norm(prefix + "input_layernorm", spec.hidden_size),
            self._linear(attention, qkv, hidden, traits.qkv_bias),
            head_norms,
            self._linear(attention, {"o_proj": hidden}, queries, traits.output_bias),
            self._norm(prefix + "post_attention_layernorm", spec.hidden_size),
            self._linear(mlp, {"gate_proj": inner, "up_proj": inner}, hidden, traits.mlp_bias),
            self._linear(mlp, {"down_proj": hidden}, inner, traits.mlp_bias),
        )

    def _whole(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        tensor = self._allocate(shape, dtype)
        self.places[name] = Place(shape, (), Rows(tensor), dtype)
        return tensor

    def _norm(self, name: str, width: int) -> Norm:
        weight = self._whole(name + ".weight", (width,), self._precision.activations)
        return Norm(weight, self._spec.norm_epsilon)

    def _linear(self, prefix: str, parts: dict[str, _Axis], inputs: _Axis, biased: bool) -> Linear:
        """One matrix for the checkpoint's `parts`, one above the other."""
        dtype, products = self._precision.activations, self._precision.products
        outputs = sum(axis.kept for axis in parts.values())
        if products in LARGEST and (inputs.kept % WIDTH_MULTIPLE or outputs % WIDTH_MULTIPLE):
            raise ModelError(
                f"quantization needs widths that are multiples of {WIDTH_MULTIPLE}, "
                f"but {prefix}{next(iter(parts))} is {outputs} by {inputs.kept}"
            )
        values = self._allocate((outputs, inputs.kept), products)
        scales = self._allocate((outputs,), torch.float32) if products in LARGEST else None
        bias = self._allocate((outputs,), dtype) if biased else None
        start = 0
        for name, axis in parts.items():
            run, start = slice(start, start + axis.kept), start + axis.kept
            target = Rows(values[run], None if scales is None else scales[run])
            shape, part = (axis.size, inputs.size), (axis.part, inputs.part)
            self.places[f"{prefix}{name}.weight"] = Place(shape, part, target, dtype)
            if bias is not None:
                self.places[f"{prefix}{name}.bias"] = Place(
                    shape[:1], part[:1], Rows(bias[run]), dtype
                )
        # Where the ranks' results are summed, only the first adds the bias.
        return Linear(Rows(values, scales), None if inputs.part.start else bias, dtype)
