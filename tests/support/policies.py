"""Two sets of weights for one tiny model, and a way to tell which of them an engine holds."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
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
    for part in (old, new):
        byte_tokenizer().save_pretrained(part)
    return Policies(old, new)


def byte_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    model = tokenizers.models.BPE({letter: i for i, letter in enumerate(alphabet)}, [])
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def trained(weights):
    """Every tensor changes, and so does every row's scale."""
    generator = torch.Generator().manual_seed(1)
    return {
        key: 0.8 * weight + 0.05 * torch.randn(weight.shape, generator=generator)
        for key, weight in sorted(weights.items())
    }


def run_with_interlude(llm, prompts, params, interlude, after_steps=4):
    """Generates, and calls `interlude` between two of the steps."""
    job = llm.intake.generate(prompts, params)

    def turns():
        yield [job]
        yield from [[]] * (after_steps - 1)
        interlude()

    feed = turns()
    llm.run(lambda idle: next(feed, None))
    return job.result()


def samples(results):
    return [output for result in results for output in result.outputs]


def assert_same(results, expected, atol=1e-4):
    for output, wanted in zip(samples(results), samples(expected), strict=True):
        assert output.token_ids == wanted.token_ids
        np.testing.assert_allclose(output.token_logprobs, wanted.token_logprobs, atol=atol)
