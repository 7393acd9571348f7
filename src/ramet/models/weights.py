"""A decoder's tensors, and where each tensor of a checkpoint goes in them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from ramet.api.errors import ModelError
from ramet.kernels.linear import Linear
from ramet.kernels.norm import Norm
from ramet.models.spec import ModelSpec

Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]
OUTPUT_NAME = "lm_head.weight"


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Norm
    qkv: Linear
    head_norms: tuple[Norm, Norm] | None
    attention_output: Linear
    mlp_norm: Norm
    gate_and_up: Linear
    down: Linear


class Weights:
    def __init__(
        self, spec: ModelSpec, dtype: torch.dtype, output_dtype: torch.dtype, allocate: Allocate
    ) -> None:
        self._spec, self._dtype, self._allocate = spec, dtype, allocate
        self._places: dict[str, Tensor] = {}  # By Hugging Face name; views of the fused tensors.
        table = (spec.vocab_size, spec.hidden_size)
        self.output = self.embedding = allocate(table, output_dtype)
        if not spec.tied_embeddings:
            self.embedding = allocate(table, dtype)
            self._places[OUTPUT_NAME] = self.output
        self._places["model.embed_tokens.weight"] = self.embedding
        self.layers = [self._layer(f"model.layers.{index}.") for index in range(spec.layers)]
        self.final_norm = self._norm("model.norm", spec.hidden_size)

    def load(self, named_tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Fill every weight, in place."""
        missing, tied_output = set(self._places), None
        for name, tensor in named_tensors:
            if name in self._places:
                place = self._places[name]
                if tensor.shape != place.shape:
                    raise ModelError(
                        f"weight {name} has shape {list(tensor.shape)}, "
                        f"but the config needs {list(place.shape)}"
                    )
                place.copy_(tensor)
                missing.discard(name)
            elif name == OUTPUT_NAME:
                tied_output = tensor
            elif not name.endswith("rotary_emb.inv_freq"):
                raise ModelError(
                    f"weight {name} has no place in the model that the config describes"
                )
        if missing:
            raise ModelError(f"the checkpoint lacks {len(missing)} weights, such as {min(missing)}")
        if tied_output is not None and not torch.equal(tied_output.to(self.output), self.output):
            raise ModelError(
                f"the config ties the embeddings, but {OUTPUT_NAME} differs from them; "
                "set tie_word_embeddings to false in config.json"
            )

    def _layer(self, prefix: str) -> Layer:
        spec, traits = self._spec, self._spec.traits
        hidden, mlp = spec.hidden_size, spec.mlp_size
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        attention = prefix + "self_attn."
        head_norms = None
        if traits.head_norms:
            query_norm = self._norm(attention + "q_norm", spec.head_dim)
            head_norms = query_norm, self._norm(attention + "k_norm", spec.head_dim)
        qkv = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        return Layer(
            self._norm(prefix + "input_layernorm", hidden),
            self._linear(attention, qkv, hidden, traits.qkv_bias),
            head_norms,
            self._linear(attention, {"o_proj": hidden}, queries, traits.output_bias),
            self._norm(prefix + "post_attention_layernorm", hidden),
            self._linear(
                prefix + "mlp.", {"gate_proj": mlp, "up_proj": mlp}, hidden, traits.mlp_bias
            ),
            self._linear(prefix + "mlp.", {"down_proj": hidden}, mlp, traits.mlp_bias),
        )

    def _norm(self, name: str, width: int) -> Norm:
        weight = self._places[name + ".weight"] = self._allocate((width,), self._dtype)
        return Norm(weight, self._spec.norm_epsilon)

    def _linear(self, prefix: str, parts: dict[str, int], inputs: int, biased: bool) -> Linear:
        """One matrix for the checkpoint's `parts`, given with their output counts."""

        def stacked(kind: str, *shape: int) -> Tensor:
            tensor = self._allocate((sum(parts.values()), *shape), self._dtype)
            for name, place in zip(parts, tensor.split([*parts.values()]), strict=True):
                self._places[f"{prefix}{name}.{kind}"] = place
            return tensor

        return Linear(stacked("weight", inputs), stacked("bias") if biased else None)
