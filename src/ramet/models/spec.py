"""What a checkpoint's config says about the maths. Whatever Ramet cannot honour is refused."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from ramet.api.errors import InvalidInputError, ModelError
from ramet.api.options import ModelOptions
from ramet.models.bridge.blueprint import (
    CLASSIFIER,
    GENERATOR,
    bundled_class,
    read_architecture,
    read_blueprint,
)
from ramet.models.bridge.survey import Survey, take_survey
from ramet.models.checkpoint import check_no_adapter, read_json
from ramet.models.families import all_families
from ramet.models.positions import TRY_TRANSFORMERS, read_context_length, read_rope, read_windows
from ramet.models.published import Quantization, check_not_modelopt, read_quantization
from ramet.models.traits import Family, Traits

# Fields that change the maths in some implementation, and the value with which they do not.
NEUTRAL_FIELDS = {
    "dual_chunk_attention_config": None,
    "is_causal": True,
    "use_bidirectional_attention": False,
    "llama_4_scaling": None,
}
NEUTRAL_IN_OWN_DECODER = {
    "partial_rotary_factor": 1.0,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
}
_FREE_TO_DIFFER = ("checkpoint_dtype", "context_length", "quantization", "expert_parallel")


@dataclass(frozen=True, slots=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # One for each layer.
    context_length: int
    rope_frequencies: Tensor  # [head_dim / 2]
    checkpoint_dtype: torch.dtype
    rope_scale: float = 1.0
    traits: Traits = field(default_factory=Traits)
    norm_epsilon: float = 0.0
    tied_embeddings: bool = False
    classes: int = 0  # Of a classification head, which takes the place of the output layer.
    quantization: Quantization | None = None  # Of the checkpoint.
    expert_parallel: bool = False
    survey: Survey | None = None  # If Transformers computes the layers.

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def output_size(self) -> int:
        return self.classes or self.vocab_size

    @property
    def fits_graphs(self) -> bool:
        return self.survey is None or not self.survey.copies_from_host

    def difference_from(self, other: "ModelSpec") -> str | None:
        """What would make the two compute differently from the same weights."""
        for name in (name for name in self.__dataclass_fields__ if name not in _FREE_TO_DIFFER):
            theirs, ours = getattr(other, name), getattr(self, name)
            if not (torch.equal(theirs, ours) if isinstance(ours, Tensor) else theirs == ours):
                return "maths" if name == "survey" else name
        return None

    def rotations(self, length: int, device: torch.device) -> Tensor:
        """[length, head_dim] float32: each position's cosines, then its sines."""
        positions = torch.arange(length, dtype=torch.float32, device=device)
        angles = positions[:, None] * self.rope_frequencies.to(device)
        return torch.cat([angles.cos(), angles.sin()], dim=1) * self.rope_scale


def read_spec(folder: Path, options: ModelOptions) -> ModelSpec:
    check_no_adapter(folder)
    fields = read_json(folder / "config.json")
    quantization = read_quantization(fields, options.quantization)
    if quantization is None:
        check_not_modelopt(folder)
    own = _own_family(fields) is not None
    if options.model_impl == "ramet" or (own and options.model_impl == "auto"):
        spec = spec_from_fields(fields, folder / "config.json")
    else:
        spec = _spec_through_transformers(folder, fields, options)
    if options.enable_expert_parallel and spec.traits.mixture is None:
        raise InvalidInputError(
            "enable_expert_parallel is for the mixtures of experts that Ramet's own decoder runs, "
            f"and not for {_architecture(fields)}"
        )
    if spec.classes and options.speculative_config:
        raise InvalidInputError(
            f"speculative_config is of no use to {_architecture(fields)}, which does not generate"
        )
    return replace(spec, quantization=quantization, expert_parallel=options.enable_expert_parallel)


def config_difference(config: Any, folder: Path, options: ModelOptions) -> str | None:
    """What sets the config of a model in memory apart from that of the checkpoint in `folder`."""
    spec, file, config = (
        read_spec(folder, options),
        folder / "config.json",
        config.get_text_config(),
    )
    if spec.survey:
        return spec.survey.blueprint.difference_from(config)
    fields = config.to_dict() | {"architectures": read_json(file)["architectures"]}
    try:
        return spec.difference_from(spec_from_fields(fields, file))
    except ModelError as error:
        return f"maths ({error})"


def spec_from_fields(fields: dict[str, Any], source: Path) -> ModelSpec:
    """For Ramet's own decoder. `source` is the file that messages name."""
    if (family := _own_family(fields)) is None:
        raise ModelError(
            f"architecture {_architecture(fields)} is not one of Ramet's own "
            f"({', '.join(all_families())}){TRY_TRANSFORMERS}"
        )
    _check_neutral(fields, NEUTRAL_FIELDS | NEUTRAL_IN_OWN_DECODER)
    _check_neutral(fields, {"hidden_act": "silu"}, TRY_TRANSFORMERS)
    try:
        config = getattr(transformers, f"{family.name}Config")(**fields)
        traits = family.traits(config)
    except Exception as error:  # Transformers' checks raise errors of many unrelated types.
        raise ModelError(f"{source} is not a valid config: {error}") from error

    layers, mixture = config.num_hidden_layers, traits.mixture
    if mixture and not 0 < mixture.choices <= mixture.experts:
        raise ModelError(
            f"config field num_experts_per_tok={mixture.choices} must be 1 to {mixture.experts}"
        )
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    frequencies, scale = read_rope(config, head_dim)
    classes = config.num_labels if _architecture(fields).endswith(CLASSIFIER) else 0
    return ModelSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=0 if mixture and len(mixture.layers) == layers else config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        windows=read_windows(config) if traits.windowed else (None,) * layers,
        traits=traits,
        norm_epsilon=config.rms_norm_eps,
        tied_embeddings=config.tie_word_embeddings and not classes,
        context_length=read_context_length(config),
        rope_frequencies=frequencies,
        rope_scale=scale,
        checkpoint_dtype=config.dtype or torch.float32,
        classes=classes,
    )


def _spec_through_transformers(
    folder: Path, fields: dict[str, Any], options: ModelOptions
) -> ModelSpec:
    _check_neutral(fields, NEUTRAL_FIELDS)
    blueprint = read_blueprint(folder, fields, options)
    speculation, ranks = options.speculative_config, options.tensor_parallel_size
    lacking = {
        f"tensor_parallel_size={ranks}": ranks > 1,
        "enable_expert_parallel": options.enable_expert_parallel,
        "speculation with a draft head": speculation and speculation.method != "suffix",
    }
    for feature in (feature for feature, asked in lacking.items() if asked):
        raise InvalidInputError(
            f"{feature} needs Ramet's own decoder, but {blueprint.name} runs through Transformers"
        )
    survey = take_survey(blueprint)
    return ModelSpec(
        vocab_size=survey.vocab_size,
        hidden_size=survey.hidden_size,
        mlp_size=survey.widest,
        heads=survey.heads,
        kv_heads=survey.kv_heads,
        head_dim=survey.head_dim,
        windows=tuple(rule.window for rule in survey.rules),
        context_length=blueprint.context_length,
        rope_frequencies=torch.zeros(survey.head_dim // 2),  # The model has turned its keys itself.
        checkpoint_dtype=blueprint.config.dtype or torch.float32,
        classes=blueprint.classes,
        survey=survey,
    )


def _architecture(fields: dict[str, Any]) -> str:
    return str(read_architecture(fields) or fields.get("model_type"))


def _own_family(fields: dict[str, Any]) -> Family | None:
    architecture, kind = _architecture(fields), str(fields.get("model_type"))
    name, joint, head = architecture.rpartition("For")
    if name == "Ministral" and f"Mistral{joint}{head}" in fields["architectures"]:
        name, kind = "Mistral", "mistral"  # What Transformers calls a Mistral with layer_types.
    family = all_families().get(name) if joint + head in (GENERATOR, CLASSIFIER) else None
    if family is None or kind not in transformers.CONFIG_MAPPING:
        return None if bundled_class(fields, architecture) else family
    # EXAONE and others borrow Llama's class, but their configs and weights have other names.
    return family if transformers.CONFIG_MAPPING[kind].__name__ == f"{name}Config" else None


def _check_neutral(fields: dict[str, Any], neutral: dict[str, Any], advice: str = "") -> None:
    for name, value in neutral.items():
        if fields.get(name) not in (None, value):
            raise ModelError(f"config field {name}={fields[name]!r:.100} is not supported{advice}")
