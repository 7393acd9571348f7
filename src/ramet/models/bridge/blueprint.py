"""Finds a checkpoint's model in Transformers or in its own code, and builds it without weights."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.overrides import TorchFunctionMode
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto import modeling_auto

from ramet.api.errors import ModelError, RametError
from ramet.api.options import ModelOptions
from ramet.models.positions import LAYER_TYPES, read_context_length

GENERATOR, CLASSIFIER = "ForCausalLM", "ForSequenceClassification"
TEXT_MODELS = {"Gemma3ForConditionalGeneration": "Gemma3ForCausalLM"}  # Of those that also see.
_CLASSES = {
    "AutoModel" + GENERATOR: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModel" + CLASSIFIER: modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
}
_ALWAYS_ALIBI = ("bloom", "mpt")
# Config fields that trainers change, and that leave the maths as it is.
_INCIDENTAL = (
    "_name_or_path", "dtype", "transformers_version", "use_cache", "_config", "_token_id",
    "dropout", "pdrop", "_specific_params", "architectures", "output_router_logits", "_loss_coef",
    "gradient_checkpointing",
)  # fmt: skip


@dataclass(frozen=True, slots=True, eq=False)
class Blueprint:
    model_class: Any
    config: Any
    context_length: int
    inside_multimodal: bool

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Blueprint)
            and self.name == other.name
            and _maths(self.config) == _maths(other.config)
        )

    @property
    def name(self) -> str:
        return str(self.model_class.__name__)

    @property
    def classes(self) -> int:
        return int(self.config.num_labels) if self.name.endswith(CLASSIFIER) else 0

    def build(self, attention: str) -> Any:
        """Its matrices have no memory yet. Its buffers are computed, and on the CPU."""
        with _EmptyOnMeta():
            model = self.model_class._from_config(
                copy.deepcopy(self.config), attn_implementation=attention, dtype=torch.float32
            )
        for module in model.modules():
            _settle_rope(module, self.context_length)
        return model.eval().requires_grad_(False)

    def difference_from(self, config: Any) -> str | None:
        """A field of both configs that may make them compute differently."""
        ours, theirs = _maths(self.config), _maths(config)
        return next(
            (name for name, value in ours.items() if theirs.get(name, value) != value), None
        )


def read_architecture(fields: dict[str, Any]) -> str | None:
    """The class to run. Transformers goes by model_type, so `architectures` picks only the head.

    A name that it does not know stays, since the code behind that may compute anything.
    """
    if not (names := fields.get("architectures")):
        return None
    name = str(names[0]).removeprefix("FSDP")  # Which `fully_shard` adds.
    classes = _CLASSES[_auto_class(name)]
    usual = classes.get(str(fields.get("model_type")), name)
    respelt = name.lower() == usual.lower() and not bundled_class(fields, name)
    return usual if respelt or name in classes.values() else name


def _auto_class(name: str | None) -> str:
    return "AutoModel" + (CLASSIFIER if name and name.endswith(CLASSIFIER) else GENERATOR)


def bundled_class(fields: dict[str, Any], name: str | None) -> str | None:
    """Where the class is, if it comes with the model."""
    return (fields.get("auto_map") or {}).get(_auto_class(name))


def read_blueprint(folder: Path, fields: dict[str, Any], options: ModelOptions) -> Blueprint:
    name = read_architecture(fields)
    with refusing(name or fields.get("model_type")):
        config, model_class = _find(folder, fields, name, options.trust_remote_code)
        _check_maths(config, model_class)
        length = read_context_length(config, options.max_model_len)
        return Blueprint(model_class, config, length, name in TEXT_MODELS)


@contextmanager
def refusing(architecture: object) -> Iterator[None]:
    """Names the model in whatever goes wrong, since its code can raise anything."""
    try:
        yield
    except Exception as error:
        cause = str(error) if isinstance(error, RametError) else f"{type(error).__name__}: {error}"
        raise ModelError(
            f"architecture {architecture} cannot run: {' '.join(cause.split()):.400}"
        ) from error


def _find(folder: Path, fields: dict[str, Any], name: str | None, trusted: bool) -> tuple[Any, Any]:
    known = fields.get("model_type") in transformers.CONFIG_MAPPING
    if known and (name is None or hasattr(transformers, name)):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if name in TEXT_MODELS:
            config.text_config.dtype = config.dtype
            return config.text_config, getattr(transformers, TEXT_MODELS[name])
        classes: Any = getattr(transformers, _auto_class(name))._model_mapping
        model_class = classes.get(type(config), None)
        if model_class is None or name not in (None, model_class.__name__) or config.sub_configs:
            _check_maths(config, model_class)
            raise ModelError(
                f"it is not the text decoder of model_type {config.model_type!r}; Ramet runs "
                "language models and classifiers that read only text"
            )
        return config, model_class
    if not (reference := bundled_class(fields, name)):
        raise ModelError(f"Transformers {transformers.__version__} does not have it")
    if not trusted:
        raise ModelError(
            f"its code ({reference}) comes with the model; set trust_remote_code if you trust it"
        )
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
    return config, get_class_from_dynamic_module(reference, folder)


def _maths(config: Any) -> dict[str, Any]:
    fields = config.to_dict().items()
    return {name: value for name, value in fields if not name.endswith(_INCIDENTAL)}


def _check_maths(config: Any, model_class: Any) -> None:
    """What a config gives away. The survey finds the rest."""
    if getattr(config, "alibi", False) or config.model_type in _ALWAYS_ALIBI:
        raise ModelError("it biases attention by distance (ALiBi)")
    if getattr(model_class, "_is_stateful", False):
        raise ModelError("it has recurrent layers")
    if unknown := set(getattr(config, "layer_types", None) or ()) - {*LAYER_TYPES, "attention"}:
        raise ModelError(
            f"its layer_types has {min(unknown)!r}, and Ramet has no recurrent layers, "
            "convolutions or attention other than full and sliding"
        )
    if config.is_encoder_decoder or getattr(config, "add_cross_attention", False):
        raise ModelError("it attends to an encoder")


def _settle_rope(module: Any, context_length: int) -> None:
    """Some RoPEs follow a batch's longest position. Shared keys need one for the whole context."""
    kinds = getattr(module, "rope_type", None)
    by_layer_type = kinds if isinstance(kinds, dict) else {None: kinds}
    for layer_type, kind in by_layer_type.items():
        if kind in ("dynamic", "longrope"):
            named = {"layer_type": layer_type} if layer_type else {}
            module(torch.zeros(1), torch.tensor([[context_length - 1]]), **named)
            module.rope_type = module.rope_type | {layer_type: "default"} if named else "default"


class _EmptyOnMeta(TorchFunctionMode):
    """Layers make their matrices with `torch.empty`, and their buffers in other ways."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return func(*args, **(kwargs or {}) | ({"device": "meta"} if func is torch.empty else {}))
