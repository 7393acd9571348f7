"""Tiny random checkpoints, and Transformers as the reference for what they compute."""

import json

import numpy as np
import torch
import transformers

VOCABULARY = 256
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def rope(**scaling):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4} | scaling}


TINY_MODELS = {
    "llama": ("Llama", {"num_attention_heads": 6, "hidden_size": 72, "tie_word_embeddings": True}),
    "llama-biases": ("Llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    "llama-linear": ("Llama", rope(rope_type="linear", factor=4.0)),
    "llama3": ("Llama", rope(**LLAMA3)),
    "mistral": ("Mistral", {"sliding_window": 24, "num_key_value_heads": 1}),
    "qwen2": ("Qwen2", {}),
    "qwen2-window": (
        "Qwen2",
        {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1},
    ),
    "qwen2-yarn": ("Qwen2", rope(**YARN)),
    "qwen3": ("Qwen3", {"head_dim": 32}),
    "qwen3-yarn": ("Qwen3", {"head_dim": 32, "tie_word_embeddings": True, **rope(**YARN)}),
}


def save_tiny_model(name, folder, max_shard_size="1GB", **changes):
    family, fields = TINY_MODELS[name]
    shape = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    config = getattr(transformers, f"{family}Config")(**(shape | fields | changes))
    model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(0)
    # With the default scale a tiny model attends evenly, which hides faults in RoPE and masks.
    for key, weight in model.named_parameters():
        weight.data.normal_(1.0 if "norm" in key else 0.0, 0.2, generator=generator)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def random_tokens(seed, count):
    return np.random.default_rng(seed).integers(0, VOCABULARY, count).tolist()


class Reference:
    def __init__(self, folder, dtype=torch.float32, device="cpu"):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        self.model.to(device)

    @torch.inference_mode()
    def logits(self, token_ids):
        """[positions, vocabulary]"""
        return self.model(torch.tensor([token_ids], device=self.model.device)).logits[0].float()

    def logprobs_of(self, token_ids):
        """Of each token but the first."""
        logprobs = self.logits(token_ids).log_softmax(1)
        return logprobs[range(len(token_ids) - 1), token_ids[1:]].cpu().numpy()

    def output_logprobs(self, prompt, output):
        return self.logprobs_of(prompt + output)[len(prompt) - 1 :]

    def greedy(self, prompt, count):
        token_ids = torch.tensor([prompt], device=self.model.device)
        generated = self.model.generate(
            token_ids,
            attention_mask=torch.ones_like(token_ids),
            max_new_tokens=count,
            do_sample=False,
        )
        return generated[0, len(prompt) :].tolist()
