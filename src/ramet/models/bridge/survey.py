"""Learns what a model asks of attention by running it once without any values.

Its code is the authority, not its config: fields mean different things in different families.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ramet.api.errors import ModelError
from ramet.kernels.attention_work import AttentionRule
from ramet.models.bridge.blueprint import Blueprint, refusing
from ramet.models.bridge.harness import (
    MASKED,
    NO_INTERFACE,
    Harness,
    MaskRecipe,
    expert_modules,
    register_attention,
)
from ramet.models.naming import Naming

_TOKENS = 3
_HARMLESS_TENSORS = ("position_ids", "cache_position")
_LOGITS = (2.0**-20, 2.0**40, -70.0, -3.0, 0.5, 20.0)  # The first two show a scale and a cap.
_SEEING_PARTS = r"\b(vision_tower|multi_modal_projector)\."


@dataclass(frozen=True, slots=True)
class Survey:
    blueprint: Blueprint
    vocab_size: int
    hidden_size: int
    widest: int  # The most values that a layer holds for a token in one tensor.
    heads: int
    kv_heads: int
    head_dim: int
    rules: tuple[AttentionRule, ...]  # In the order of the calls.
    logit_scale: float
    logit_cap: float | None
    copies_from_host: bool  # Which a CUDA graph cannot.
    naming: Naming = field(compare=False)


def take_survey(blueprint: Blueprint) -> Survey:
    register_attention()
    with refusing(blueprint.name), torch.inference_mode():
        model, calls, watch = _build(blueprint), list[Any](), _Watch()
        if any(name.endswith("sinks") for name, _ in model.named_parameters()):
            raise ModelError("it has attention sinks")
        naming = _read_naming(model, blueprint)
        for _, module in expert_modules(model):
            module.forward = _size_experts
        harness = Harness(model.to("meta"), bool(blueprint.classes))
        harness.answer = torch.tensor([[_LOGITS]], dtype=torch.float64)

        def attention(module: Any, queries: Tensor, *rest: Any) -> Tensor:
            calls.append((module, queries, *rest))
            return queries.new_empty(*queries.transpose(1, 2).shape[:3], rest[1].shape[3])

        tokens = torch.zeros(_TOKENS, dtype=torch.int32, device="meta")
        with watch:
            states, logits = harness(tokens, tokens, attention)
        heads, kv_heads, head_dim = _read_shape(calls)
        return Survey(
            blueprint, len(model.get_input_embeddings().weight), states.shape[1], watch.widest,
            heads, kv_heads, head_dim,
            tuple(_read_rule(module, mask, arguments) for module, *_, mask, arguments in calls),
            *_read_logits(logits.flatten().double()), watch.copies_from_host, naming,
        )  # fmt: skip


def _build(blueprint: Blueprint) -> Any:
    try:
        return blueprint.build(MASKED)
    except KeyError as error:  # Older code looks an implementation up in a table of its own.
        if error.args == (MASKED,):
            raise ModelError(NO_INTERFACE) from error
        raise


def _size_experts(states: Tensor, chosen: Tensor, _: Tensor) -> Tensor:
    """Stands in for them, and holds about as much as their kernel does."""
    if len(states) != _TOKENS:
        raise ModelError("its experts do not take one row for each token")
    return states[:, None].repeat(1, 2 * chosen.shape[1], 1).sum(1)


def _read_shape(calls: list[Any]) -> tuple[int, int, int]:
    if not calls:
        raise ModelError(NO_INTERFACE)
    shapes = {tuple(tuple(tensor.shape) for tensor in call[1:4]) for call in calls}
    queries, keys, values = min(shapes)
    if len(shapes) > 1:
        raise ModelError("its layers have heads of different numbers or sizes")
    if keys != values or queries[::2] != (1, _TOKENS) or keys[2:] != queries[2:] or keys[3] % 2:
        raise ModelError("its keys and values are not one of each for a token, of one even size")
    return queries[1], keys[1], keys[3]


def _read_rule(module: Any, mask: Any, arguments: dict[str, Any]) -> AttentionRule:
    for name, value in arguments.items():
        if isinstance(value, Tensor) and name not in _HARMLESS_TENSORS:
            what = "attention sinks" if name == "s_aux" else "a further input to attention"
            raise ModelError(f"it has {what} ({name})")
    causal = getattr(module, "is_causal", True) and arguments.get("is_causal") is not False
    if not causal or not isinstance(mask, MaskRecipe) or not _is_causal(mask):
        raise ModelError("its attention is not causal, over all tokens or a sliding window")
    return AttentionRule(mask.window, arguments.get("scaling"), arguments.get("softcap"))


def _is_causal(mask: MaskRecipe) -> bool:
    reach = mask.window or 2**16
    queries, keys = torch.tensor([[0], [reach + 1]]), torch.arange(reach + 3)
    expected = (keys <= queries) & (keys > queries - (mask.window or 2 * reach))
    return torch.equal(mask.allows(torch.tensor(0), torch.tensor(0), queries, keys), expected)


def _read_logits(results: Tensor) -> tuple[float, float | None]:
    """The scale, and the soft cap after it, that turn `_LOGITS` into `results`."""
    given = torch.tensor(_LOGITS, dtype=torch.float64)
    scale, limit = float(f"{results[0] / given[0]:.9g}"), float(results[1])
    cap = limit if limit < scale * _LOGITS[1] / 2 else None
    expected = (given * scale / cap).tanh() * cap if cap else given * scale
    if not torch.allclose(results, expected, rtol=1e-5):
        raise ModelError("it changes its logits other than by a scale and a soft cap")
    return scale, cap


def _read_naming(model: Any, blueprint: Blueprint) -> Naming:
    # These take seconds to import, which Ramet's own families should not pay.
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    first_names: dict[int, str] = {}
    named = model.named_parameters(remove_duplicate=False)
    kept_as = {name: first_names.setdefault(id(tensor), name) for name, tensor in named}
    tops, base = {name.split(".")[0] for name in kept_as}, model.base_model_prefix
    changes = get_model_conversion_mapping(model)
    renamings = [change for change in changes if isinstance(change, WeightRenaming)]

    def rename(name: str) -> str:
        if blueprint.inside_multimodal:
            name = name.replace("language_model.", "", 1)
        for renaming in () if name in kept_as else renamings:
            name = renaming.rename_source_key(name)[0]
        return name if name.split(".")[0] in tops else f"{base}.{name}"

    # Old checkpoints hold their causal masks.
    unused = (*(model._keys_to_ignore_on_load_unexpected or ()), r"\.masked_bias$")
    naming = Naming(
        rename,
        tied={name: kept for name, kept in kept_as.items() if name != kept},
        unused=(*unused, _SEEING_PARTS) if blueprint.inside_multimodal else unused,
        fused=_read_fused(model, changes),
    )
    experts = [len(module.down_proj) for _, module in expert_modules(model)]
    return replace(naming, experts=max(experts, default=0))


def _read_fused(model: Any, changes: list[Any]) -> dict[str, dict[str, int]]:
    """Matrices that files hold as one, such as Sarvam's Q, K and V."""
    tensors, fused = dict(model.named_parameters()), {}
    for change in changes:
        match getattr(change, "operations", None):
            case [step] if type(step).__name__ == "Split" and step.dim == 0:
                whole, parts = change.source_patterns[0], change.target_patterns
                for name in (name for name in tensors if parts[0] in name):
                    names = [name.replace(parts[0], part) for part in parts]
                    fused[name.replace(parts[0], whole)] = {n: len(tensors[n]) for n in names}
    return fused


class _Watch(TorchFunctionMode):
    """The meta device stands for the GPU."""

    widest = 0
    copies_from_host = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, given = getattr(func, "__name__", ""), [*args, *(kwargs or {}).values()]
        given += [item for each in given if isinstance(each, tuple) for item in each]
        tensors = [each for each in given if isinstance(each, Tensor)]
        if name in ("__bool__", "item", "tolist", "nonzero") and tensors[0].is_meta:
            raise ModelError("its code branches on a batch's values, so requests would interfere")
        result = func(*args, **(kwargs or {}))
        made = args[0] if name == "__setitem__" else result
        if isinstance(made, Tensor) and made.is_meta:
            if _TOKENS in made.shape and made._base is None:
                self.widest = max(self.widest, made.numel() // _TOKENS)
            self.copies_from_host |= (
                name in ("tensor", "as_tensor", "new_tensor", "__setitem__")
                or (name == "__getitem__" and any(isinstance(each, list) for each in given))
                or any(not each.is_meta and (each.ndim > 0 or name == "to") for each in tensors)
            )
        return result
