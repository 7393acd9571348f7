import pytest
import torch
from peft import IA3Config, LoraConfig, PromptTuningConfig, get_peft_model
from torch import distributed
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard

from ramet import ModelError
from ramet.rollout import trainer_weights
from support.models import Reference, random_tokens, save_tiny_model

TOKENS = torch.tensor([random_tokens(0, 12)])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_model("qwen2", tmp_path_factory.mktemp("biased"))


@pytest.fixture
def one_rank(tmp_path):
    distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield distributed.device_mesh.init_device_mesh("cpu", (1,))
    distributed.destroy_process_group()


def adapted(folder, **lora):
    model = get_peft_model(Reference(folder).model, LoraConfig(**lora))
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator)
    return model


def logits_with(folder, weights):
    plain = Reference(folder).model
    plain.load_state_dict(dict(weights))
    return plain(TOKENS).logits


@pytest.mark.parametrize(
    "lora",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["q_proj", "down_proj"], "use_dora": True},
        {"target_modules": ["v_proj"], "lora_bias": True},
        {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"]},
    ],
)
def test_merged_weights_compute_what_the_adapted_model_does(folder, lora):
    model = adapted(folder, **lora)
    expected = model(TOKENS).logits
    assert not torch.allclose(expected, Reference(folder).model(TOKENS).logits, atol=1e-2)
    merged = logits_with(folder, trainer_weights(model))
    torch.testing.assert_close(merged, expected, atol=1e-4, rtol=0)
    assert torch.equal(model(TOKENS).logits, expected)


def test_lora_on_stacked_experts_is_merged(tmp_path, one_rank):
    folder = save_tiny_model("qwen3-moe", tmp_path / "model", num_hidden_layers=1)
    stacks = ["experts.gate_up_proj", "experts.down_proj", "gate.weight"]
    model = adapted(folder, target_modules=["q_proj"], target_parameters=stacks)
    expected = model(TOKENS).logits
    merged = logits_with(folder, trainer_weights(fully_shard(model, mesh=one_rank)))
    torch.testing.assert_close(merged, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("lora", [False, True])
def test_the_buffers_of_a_checkpoint_are_sent(folder, lora):
    model = Reference(folder).model
    model.model.layers[0].mlp.up_proj.register_buffer("shift", torch.ones(4))
    names = model.state_dict().keys()
    if lora:
        model = get_peft_model(model, LoraConfig(target_modules=["up_proj"]))
    assert dict(trainer_weights(model)).keys() == names


@pytest.mark.parametrize("option", ["alora_invocation_tokens", "trainable_token_indices"])
def test_lora_that_cannot_be_merged_is_refused_by_name(folder, option):
    with pytest.raises(ModelError, match=f"LoRA with {option}"):
        next(trainer_weights(adapted(folder, task_type="CAUSAL_LM", **{option: [1, 2]})))


def test_wrappers_leave_no_prefix(folder, one_rank):
    model = Reference(folder).model
    names = list(model.state_dict())
    model.model.layers[1] = checkpoint_wrapper(model.model.layers[1])
    wrapped = torch.compile(torch.nn.parallel.DistributedDataParallel(model), backend="eager")
    assert [name for name, _ in trainer_weights(wrapped)] == names


@pytest.mark.parametrize("use_dora", [False, True])
def test_shards_are_gathered(folder, one_rank, use_dora):
    model = adapted(folder, target_modules="all-linear", use_dora=use_dora)
    expected = model(TOKENS).logits
    weights = list(trainer_weights(fully_shard(model, mesh=one_rank)))
    assert {type(tensor) for _, tensor in weights} == {torch.Tensor}
    torch.testing.assert_close(logits_with(folder, weights), expected, atol=1e-4, rtol=0)


def test_tied_weights_go_once(tmp_path):
    model = Reference(save_tiny_model("llama", tmp_path)).model
    assert model.state_dict().keys() - dict(trainer_weights(model)).keys() == {"lm_head.weight"}


@pytest.mark.parametrize(
    "config", [IA3Config(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)]
)
def test_other_peft_methods_are_refused(folder, config):
    with pytest.raises(ModelError, match="only LoRA"):
        list(trainer_weights(get_peft_model(Reference(folder).model, config)))


def test_lora_that_would_untie_the_embeddings_is_refused(tmp_path):
    tied = save_tiny_model("qwen3-yarn", tmp_path)
    for lora in ({"modules_to_save": ["lm_head"]}, {"target_modules": ["embed_tokens"]}):
        with pytest.raises(ModelError, match="ensure_weight_tying"):
            next(trainer_weights(adapted(tied, **({"target_modules": ["q_proj"]} | lora))))
    saved = {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}
    assert dict(trainer_weights(adapted(tied, target_modules=["q_proj"], **saved)))
