"""Reads an EAGLE-3 head, in its authors' layout or in that of `speculators`."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, PositiveInt, ValidationError
from torch import Tensor

from ramet.api.errors import ModelError
from ramet.models.checkpoint import read_json, read_weights, weight_files
from ramet.models.spec import ModelSpec, spec_from_fields

PICKLED_WEIGHTS = "pytorch_model.bin"
LAYER = "layers.0."
EMBEDDING = "embed_tokens.weight"
OUTPUT = "lm_head.weight"
TRAINING_ONLY = ("t2d", "verifier_")


class _Layout(BaseModel):
    """Where a config keeps its other fields."""

    speculators_model_type: str = "eagle3"
    transformer_layer_config: dict[str, Any] | None = None
    eagle_config: dict[str, Any] | None = None


class _Taps(BaseModel):
    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    target_layer_ids: list[int] | None = None


class _Settings(BaseModel):
    target_hidden_size: PositiveInt | None = None
    draft_vocab_size: PositiveInt | None = None
    norm_before_residual: bool | None = None
    norm_output: bool | None = None
    norm_before_fc: bool | None = None
    fc_norm: bool | None = None


class _Window(BaseModel):
    sliding_window: PositiveInt | None = None


@dataclass(frozen=True, slots=True)
class EagleSpec:
    layer: ModelSpec
    window: int | None
    taps: tuple[int, ...]  # The target's layers whose inputs it reads, in order.
    target_hidden_size: int
    draft_vocab_size: int
    has_embedding: bool  # Otherwise it uses the target's.
    has_output: bool  # Likewise.
    norm_before_residual: bool
    norm_output: bool  # The next pass takes the state after the final norm.
    norm_before_fc: bool  # One norm over all taps.
    fc_norm: bool  # A norm for each.


@dataclass(frozen=True, slots=True)
class EagleCheckpoint:
    spec: EagleSpec
    weights: dict[str, Tensor]  # By their names in the `speculators` layout.
    target_ids: Tensor  # [draft vocabulary] int64


def read_eagle(folder: Path, target: ModelSpec) -> EagleCheckpoint:
    """Refuses a head that cannot have been trained for `target`."""
    fields, weights = read_json(folder / "config.json"), _read_tensors(folder)
    if "fc.weight" not in weights or LAYER + "hidden_norm.weight" not in weights:
        raise ModelError("it is not an EAGLE-3 head, which has the weights fc and hidden_norm")
    if (layers := len({name.split(".")[1] for name in weights if name.startswith("layers.")})) > 1:
        raise ModelError(f"it has {layers} layers, and Ramet runs heads of one")
    spec = _read_spec(folder, fields, weights, target)
    _check_fit(spec, target, torch.atleast_1d(weights["fc.weight"]).shape[-1])
    return EagleCheckpoint(spec, weights, _target_ids(weights.pop("d2t", None), spec))


def _read_tensors(folder: Path) -> dict[str, Tensor]:
    pickled = folder / PICKLED_WEIGHTS
    if pickled.exists() and not any(folder.glob("model*.safetensors")):
        pairs = _unpickle(pickled)
    else:
        pairs = read_weights(weight_files(folder))
    return {
        name.removeprefix("model.").replace("midlayer.", LAYER): tensor
        for name, tensor in pairs
        if not name.startswith(TRAINING_ONLY)
    }


def _unpickle(file: Path) -> Iterator[tuple[str, Tensor]]:
    refusal = ModelError(f"{file} is damaged, or holds more than tensors")
    try:
        pairs = torch.load(file, map_location="cpu", weights_only=True).items()
    except Exception as error:  # Bytes that are no pickle raise errors of many unrelated types.
        raise refusal from error
    if not all(isinstance(name, str) and isinstance(tensor, Tensor) for name, tensor in pairs):
        raise refusal
    return iter(pairs)


def _checked[Fields: BaseModel](kind: type[Fields], fields: dict[str, Any]) -> Fields:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        raise ModelError(
            f"config field {fault['loc'][0]} has {fault['input']!r:.60}: {fault['msg']}"
        ) from None


def _read_spec(
    folder: Path, fields: dict[str, Any], weights: dict[str, Tensor], target: ModelSpec
) -> EagleSpec:
    layout = _checked(_Layout, fields)
    layer_fields = layout.transformer_layer_config or fields
    settings = _checked(_Settings, (layout.eagle_config or {}) | fields)
    if (kind := layout.speculators_model_type) != "eagle3":
        raise ModelError(f"its speculators_model_type is {kind!r}, not 'eagle3'")
    # What heads call their architecture varies, and says nothing about their layer.
    family = "Qwen3" if LAYER + "self_attn.q_norm.weight" in weights else "Llama"
    named = {"architectures": [f"{family}ForCausalLM"], "model_type": family.lower()}
    # Some configs are copies of the target's, and still list its layers.
    single = {"num_hidden_layers": 1, "layer_types": None}
    layer = spec_from_fields(layer_fields | named | single, folder / "config.json")
    kinds = layer_fields.get("layer_types")
    windowed = isinstance(kinds, list) and kinds[:1] == ["sliding_attention"]
    return EagleSpec(
        layer=layer,
        window=_checked(_Window, layer_fields).sliding_window if windowed else None,
        taps=_read_taps(fields, layout.eagle_config or {}, target.layers),
        target_hidden_size=settings.target_hidden_size or target.hidden_size,
        draft_vocab_size=settings.draft_vocab_size or layer.vocab_size,
        has_embedding=EMBEDDING in weights,
        has_output=OUTPUT in weights,
        norm_before_residual=bool(settings.norm_before_residual),
        norm_output=bool(settings.norm_output),
        norm_before_fc=bool(settings.norm_before_fc),
        fc_norm=bool(settings.fc_norm),
    )


def _read_taps(fields: dict[str, Any], nested: dict[str, Any], layers: int) -> tuple[int, ...]:
    """Trainers join states as the layers make them, whatever order a config lists them in."""
    given = _checked(_Taps, fields)
    if ids := given.eagle_aux_hidden_state_layer_ids:
        leaving = False
    elif ids := _checked(_Taps, nested).eagle_aux_hidden_state_layer_ids:
        # Most trainers name the layer that a state leaves, and then the usual first tap is 1.
        leaving = min(ids) == 1 and max(ids) < layers - 1
    elif ids := given.target_layer_ids:
        leaving = True
    else:
        return 2, layers // 2, layers - 3
    return tuple(sorted(layer + leaving for layer in ids))


def _check_fit(spec: EagleSpec, target: ModelSpec, fc_inputs: int) -> None:
    layer, taps = spec.layer, len(spec.taps)
    if layer.vocab_size != target.vocab_size:
        raise ModelError(
            f"it is for a vocabulary of {layer.vocab_size} tokens, "
            f"but the model has {target.vocab_size}"
        )
    if not all(tap in range(target.layers) for tap in spec.taps):
        raise ModelError(
            f"it reads the states that enter layers {list(spec.taps)}, "
            f"but the model has layers 0 to {target.layers - 1}"
        )
    if spec.target_hidden_size != target.hidden_size or fc_inputs != taps * target.hidden_size:
        raise ModelError(
            f"it reads {taps} states of {fc_inputs} values in all, "
            f"but the model's hidden size is {target.hidden_size}"
        )
    if not (spec.has_embedding and spec.has_output) and layer.hidden_size != target.hidden_size:
        raise ModelError(
            f"it has no {OUTPUT if spec.has_embedding else EMBEDDING}, and the model's are "
            f"{target.hidden_size} wide, not {layer.hidden_size}"
        )
    if not spec.has_output and spec.draft_vocab_size != target.vocab_size:
        raise ModelError(f"it has no {OUTPUT} for its draft_vocab_size of {spec.draft_vocab_size}")


def _target_ids(offsets: Tensor | None, spec: EagleSpec) -> Tensor:
    count, vocabulary = spec.draft_vocab_size, spec.layer.vocab_size
    if offsets is None and count == vocabulary:
        return torch.arange(count)
    if offsets is None or offsets.shape != (count,):
        raise ModelError(f"its draft vocabulary needs a d2t of {count} offsets")
    ids = torch.arange(count) + offsets.long()
    if ids.min() < 0 or ids.max() >= vocabulary or len(ids.unique()) < count:
        raise ModelError(f"its d2t must hold offsets to distinct token ids below {vocabulary}")
    return ids
