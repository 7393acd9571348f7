"""Two sets of weights for one tiny model, and a way to tell which of them an engine holds."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from ramet import SamplingParams
from support.models import random_tokens, save_tiny_model

PROMPTS = [random_tokens(0, 40) + random_tokens(seed, 7) for seed in (1, 2, 3)]
PARAMS = SamplingParams(max_tokens=8, seed=5, logprobs=0, detokenize=False)


@dataclass(frozen=True)
class Policies:
    old: Path
    new: Path

    @property
    def old_weights(self):
        return load_file(self.old / "model.safetensors")

    @property
    def new_weights(self):
        return load_file(self.new / "model.safetensors")


def save_policies(name, folder):
    # Wide enough for 8-bit products on two ranks.
    shape = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    old, new = (save_tiny_model(name, folder / part, **shape) for part in ("old", "new"))
    save_file(trained(load_file(old / "model.safetensors")), new / "model.safetensors")
    return Policies(old, new)


def trained(weights):
    """Every tensor changes, and so does every row's scale."""
    generator = torch.Generator().manual_seed(1)
    return {
        key: 0.8 * weight + 0.05 * torch.randn(weight.shape, generator=generator)
        for key, weight in sorted(weights.items())
    }


def samples(results):
    return [output for result in results for output in result.outputs]


def assert_same(results, expected, atol=1e-4):
    for output, wanted in zip(samples(results), samples(expected), strict=True):
        assert output.token_ids == wanted.token_ids
        np.testing.assert_allclose(output.token_logprobs, wanted.token_logprobs, atol=atol)
