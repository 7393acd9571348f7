"""Teach a small model to answer in about eight words, by GRPO with 8-bit rollouts.

pip install '.[trl]'
python examples/grpo_trl.py --quantization int8 --lora
accelerate launch examples/grpo_trl.py --model Qwen/Qwen3-0.6B --quantization fp8 --sleep
"""

import argparse

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig

from ramet.rollout.trl import RametGRPOTrainer

TOPICS = ["rain", "a volcano", "a prime number", "bread", "the Moon", "a violin", "sleep", "rust"]
WORDS = 8


def near_target_length(completions: list[list[dict[str, str]]], **columns: object) -> list[float]:
    return [-abs(len(turns[0]["content"].split()) - WORDS) / WORDS for turns in completions]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantization", choices=["fp8", "int8"])
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--sleep", action="store_true", help="free the engine while training")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--output", default="grpo-output")
    arguments = parser.parse_args()

    on_gpu = torch.cuda.is_available()
    prompts = [[{"role": "user", "content": f"What is {topic}?"}] for topic in TOPICS]
    trainer = RametGRPOTrainer(
        arguments.model,
        reward_funcs=near_target_length,
        args=GRPOConfig(
            output_dir=arguments.output,
            max_steps=arguments.steps,
            learning_rate=5e-4 if arguments.lora else 1e-5,
            per_device_train_batch_size=8,
            num_generations=8,
            max_completion_length=32,
            logging_steps=1,
            report_to="none",
            use_cpu=not on_gpu,
            bf16=on_gpu,
        ),
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        peft_config=LoraConfig(target_modules="all-linear") if arguments.lora else None,
        engine_options={"quantization": arguments.quantization, "max_model_len": 256},
        enable_sleep=arguments.sleep,
    )
    with trainer.llm:
        trainer.train()


if __name__ == "__main__":
    main()
