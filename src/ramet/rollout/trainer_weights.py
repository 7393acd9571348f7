"""A model in training, as the names and whole tensors that its checkpoint would have."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ramet.api.errors import ModelError

Gather = Callable[[list[nn.Parameter]], AbstractContextManager[Any]]
Weights = Iterator[tuple[str, Tensor]]

# A wrapper's class, and the attribute that holds what it wraps. By name, to import none of them.
_WRAPPERS = {
    "CheckpointWrapper": "_checkpoint_wrapped_module",
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    "DistributedDataParallel": "module",
    "LoraModel": "model",
    "OffloadWrapper": "_checkpoint_wrapped_module",
    "OptimizedModule": "_orig_mod",
    "PeftModel": "base_model",
}
_UNMERGEABLE_OPTIONS = ("alora_invocation_tokens", "arrow_config", "trainable_token_indices")


@torch.no_grad()
def trainer_weights(model: nn.Module, gather: Gather = nullcontext) -> Weights:
    """Yields one tensor at a time, with LoRA merged into a copy and wrappers' prefixes dropped.

    Shards are gathered by collectives, so every rank of a sharded model must read to the end.
    `gather` makes parameters whole within a block, as DeepSpeed's `GatheredParameters` does.
    """
    yield from _Walk(gather).visit(model, "")


class _Walk:
    def __init__(self, gather: Gather) -> None:
        self._gather = gather
        self._sent: set[nn.Parameter] = set()  # So that tied weights go once.

    def visit(self, module: Any, prefix: str) -> Weights:
        kinds = {kind.__name__ for kind in type(module).__mro__}
        if "PeftModel" in kinds:
            _check_lora(module)
        if wrappers := kinds & _WRAPPERS.keys():
            yield from self.visit(getattr(module, _WRAPPERS[wrappers.pop()]), prefix)
        elif "FullyShardedDataParallel" in kinds:
            with module.summon_full_params(module, recurse=False, writeback=False):
                yield from self.visit(module.module, prefix)
        elif "ModulesToSaveWrapper" in kinds:
            copies = [module.modules_to_save[name] for name in _active(module, "modules_to_save")]
            yield from self.visit(copies[0] if copies else module.original_module, prefix)
        elif "LoraLayer" in kinds:
            with self._gather(list(module.parameters())):
                yield from ((prefix + name, _whole(t)) for name, t in _merged(module).items())
            yield from self._visit_rest(module.get_base_layer(), prefix)
        elif "BaseTunerLayer" in kinds:
            raise _unmergeable(type(module).__name__)
        else:
            for name, parameter in module.named_parameters(recurse=False):
                if parameter not in self._sent:
                    self._sent.add(parameter)
                    with self._gather([parameter]):
                        yield prefix + name, _whole(parameter)
            yield from self._visit_rest(module, prefix)

    def _visit_rest(self, module: nn.Module, prefix: str) -> Weights:
        """Its children, and the buffers that a checkpoint holds, such as a router's bias."""
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.is_floating_point() and name not in module._non_persistent_buffers_set:
                yield prefix + name, _whole(buffer)
        for name, child in module.named_children():
            yield from self.visit(child, f"{prefix}{name}.")


def _check_lora(model: Any) -> None:
    config = model.active_peft_config
    if config.peft_type != "LORA":
        raise _unmergeable(type(config).__name__)
    for option in (option for option in _UNMERGEABLE_OPTIONS if getattr(config, option, None)):
        raise ModelError(f"LoRA with {option} cannot be merged for rollouts; leave it unset")
    # The engine has one matrix where the config ties two, so training must not part them.
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    adapted = any(hasattr(end, "active_adapters") for end in ends)
    kept_tied = getattr(config, "ensure_weight_tying", False)
    if model.config.tie_word_embeddings and adapted and not kept_tied:
        raise ModelError(
            "the model ties lm_head to its embeddings, and this LoRA config trains them apart; "
            "leave both out, or set modules_to_save=['embed_tokens'] and ensure_weight_tying=True"
        )


def _merged(layer: Any) -> dict[str, Tensor]:
    """Never in place: unmerging would leave rounding errors in the frozen weights."""
    # Stacked experts have one wrapper around another, each for one parameter.
    base, name = layer.base_layer, getattr(layer, "parameter_name", "weight")
    nested = base is not layer.get_base_layer()
    tensors = _merged(base) if nested else dict(base.named_parameters(recurse=False))
    for adapter in _active(layer, "lora_A") + _active(layer, "lora_embedding_A"):
        if adapter in layer.merged_adapters:
            continue
        weight = tensors[name]
        if variant := layer.lora_variant.get(adapter):  # Such as DoRA, which works on shards.
            tensors[name] = variant.merge_safe(layer, adapter, weight)
        else:
            merged = _whole(weight) + _whole(layer.get_delta_weight(adapter))
            tensors[name] = merged.to(weight.dtype)
        if layer.lora_bias.get(adapter):
            shift = _whole(layer.lora_B[adapter].bias) * layer.scaling[adapter]
            tensors["bias"] = _whole(tensors.get("bias", torch.zeros_like(shift))) + shift
    return tensors


def _active(layer: Any, holder: str) -> list[str]:
    names = [] if layer.disable_adapters else layer.active_adapters
    return [name for name in names if name in getattr(layer, holder)]


def _whole(tensor: Any) -> Tensor:
    if not tensor.is_floating_point() or hasattr(tensor, "quant_state"):
        raise ModelError("the trainer's weights are quantised; rollouts need them as floats")
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach()


def _unmergeable(kind: str) -> ModelError:
    return ModelError(f"of PEFT's methods only LoRA can be merged for rollouts, not {kind}")
