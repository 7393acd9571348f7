import math

import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig

from ramet import InvalidInputError
from ramet.rollout.trl import RametGRPOTrainer
from support.models import rope

PROMPTS = [f"w{index} w7 w{2 * index}" for index in range(2, 10)]


def share_of_low_tokens(completion_ids, **columns):
    return [np.mean([2 <= token < 34 for token in ids]) for ids in completion_ids]


@pytest.fixture
def make_trainer(policy_folder, tmp_path):
    trainers = []

    def make(config=None, quantization=None, engine_options=None, **arguments):
        settings = {
            "max_steps": 3,
            "learning_rate": 1e-2,
            "per_device_train_batch_size": 16,
            "num_generations": 8,
            "max_completion_length": 8,
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": "none",
            "use_cpu": True,
            "bf16": False,
            "gradient_checkpointing": False,
            "disable_tqdm": True,
        }
        options = {"quantization": quantization, "kv_cache_tokens": 2048} | (engine_options or {})
        trainer = RametGRPOTrainer(
            str(policy_folder),
            share_of_low_tokens,
            GRPOConfig(str(tmp_path), **settings | (config or {})),
            Dataset.from_dict({"prompt": PROMPTS}),
            engine_options=options,
            **arguments,
        )
        trainers.append(trainer)
        return trainer

    yield make
    for trainer in trainers:
        trainer.llm.close()


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def one_batch(trainer):
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    rows = [{"prompt": prompt} for prompt in PROMPTS[:2] for _ in range(8)]
    return trainer._generate_and_score_completions(rows)


def loss_and_gradient(trainer, batch):
    loss = trainer.compute_loss(trainer.model, batch)
    (gradient,) = torch.autograd.grad(loss, trainer.model.model.norm.weight)
    return loss.detach(), gradient


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_grpo_raises_the_reward(make_trainer, quantization):
    trainer = make_trainer({"max_steps": 30}, quantization)
    trainer.train()
    rewards, gaps = logged(trainer, "reward"), logged(trainer, "rollout/max_logprob_gap")
    assert np.mean(rewards[:3]) < 0.3
    assert np.mean(rewards[-3:]) > 0.7
    assert trainer.importance_correction == bool(quantization)
    assert (max(gaps) > 1e-3) == bool(quantization)
    assert max(logged(trainer, "rollout/kl")) < 0.01


def test_lora_rollouts_follow_the_adapter_through_sleep_and_temperature(make_trainer):
    lora = LoraConfig(target_modules="all-linear")
    trainer = make_trainer({"temperature": 0.7, "top_k": 50}, peft_config=lora, enable_sleep=True)
    assert trainer.llm.is_sleeping()
    trainer.train()
    assert all(p.any() for name, p in trainer.model.named_parameters() if "lora_B" in name)
    assert max(logged(trainer, "rollout/max_logprob_gap")) < 1e-4
    assert trainer.llm.is_sleeping()
    assert trainer.llm.lifecycle().weight_version == "2"


def test_eight_bit_rollouts_change_the_loss_by_default(make_trainer):
    trainer = make_trainer(quantization="int8")
    batch = one_batch(trainer)
    weighted, _ = loss_and_gradient(trainer, batch)
    trainer.importance_correction = False
    plain, _ = loss_and_gradient(trainer, batch)
    assert abs(weighted - plain) > 1e-4


@pytest.mark.parametrize("loss_type", ["dapo", "grpo", "cispo", "sapo", "vespo"])
def test_each_loss_is_scaled_by_the_truncated_weight(make_trainer, loss_type):
    trainer = make_trainer({"loss_type": loss_type}, importance_cap=3)
    batch = one_batch(trainer)
    _, plain = loss_and_gradient(trainer, batch)
    assert plain.abs().max() > 1e-3
    trainer.importance_correction = True
    for ratio, weight in [(0.5, 0.5), (10, 3)]:
        shifted = batch["sampling_per_token_logps"] - math.log(ratio)
        _, gradient = loss_and_gradient(trainer, batch | {"sampling_per_token_logps": shifted})
        torch.testing.assert_close(gradient, weight * plain, atol=1e-5, rtol=1e-3)


def test_a_batch_that_is_used_twice_is_weighed_against_the_policy_that_sampled_it(make_trainer):
    trainer = make_trainer({"num_iterations": 2, "max_steps": 4}, importance_correction=True)
    trainer.train()
    assert max(logged(trainer, "rollout/max_logprob_gap")) < 1e-4


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"config": {"use_vllm": True}}, "use_vllm=True"),
        (
            {"config": {"model_init_kwargs": rope(rope_type="linear", factor=2.0)}},
            r'differs in rope_frequencies .*engine_options={"model"',
        ),
        ({"importance_cap": 0.5}, "cap must be 1 or more"),
        ({"engine_options": {"logprobs_mode": "raw_logprobs"}}, "temperature_logprobs"),
        ({"engine_options": {"quantisation": "int8"}}, "did you mean 'quantization'"),
        ({"config": {"generation_kwargs": {"num_beams": 2}}}, "unknown option 'num_beams'"),
        ({"config": {"generation_kwargs": {"seed": 2}}}, "cannot set n or seed"),
    ],
)
def test_bad_settings_are_refused(make_trainer, arguments, cause):
    with pytest.raises(InvalidInputError, match=cause):
        make_trainer(**arguments)
