"""What a config says about positions: their rotation, their number, and each layer's window."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ramet.api.errors import ModelError

ROPE_TYPES = ("default", "linear", "llama3", "yarn")
LAYER_TYPES = ("full_attention", "sliding_attention")
TRY_TRANSFORMERS = '; model_impl="transformers" may run it'


def read_rope(config: Any, head_dim: int) -> tuple[Tensor, float]:
    """The frequencies, [head_dim / 2], and the factor on cosines and sines."""
    rope = config.rope_parameters
    kind = rope.get("rope_type")
    if kind not in ROPE_TYPES:
        raise ModelError(
            f"rope_type {kind!r} is not supported; Ramet's own decoder has "
            f"{', '.join(ROPE_TYPES)}{TRY_TRANSFORMERS}"
        )
    if rope.get("partial_rotary_factor") not in (None, 1.0):
        raise ModelError("config field partial_rotary_factor is not supported")
    if kind != "default":
        return ROPE_INIT_FUNCTIONS[kind](config)
    exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
    return 1.0 / rope["rope_theta"] ** exponents, 1.0


def read_context_length(config: Any, wanted: int | None = None) -> int:
    rope = getattr(config, "rope_parameters", None) or {}
    if not (length := getattr(config, "max_position_embeddings", None) or wanted):
        raise ModelError("the config gives no max_position_embeddings; set max_model_len")
    kind, original = rope.get("rope_type"), rope.get("original_max_position_embeddings", length)
    if kind == "yarn" and rope.get("factor"):  # People turn it on and leave the length as it was.
        return max(int(length), int(original * rope["factor"]))
    # LongRoPE turns every position otherwise in a longer context, so that has to be asked for.
    return int(original if kind == "longrope" and (wanted or 0) <= original else length)


def read_windows(config: Any) -> tuple[int | None, ...]:
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    if unknown := set(kinds) - set(LAYER_TYPES):
        raise ModelError(f"config field layer_types has {min(unknown)!r}, which is not supported")
    window = getattr(config, "sliding_window", None)
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)
