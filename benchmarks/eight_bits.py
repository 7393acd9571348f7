"""What 8 bits cost a real model on real text: perplexity, and KL from Transformers in float32.

    python benchmarks/eight_bits.py HuggingFaceTB/SmolLM2-360M-Instruct

The text is the start of eight sections of Python's language reference, which come with Python.
"""

import argparse
from contextlib import closing
from pydoc_data.topics import topics

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ramet.api.messages import EngineRequest, StepInput
from ramet.api.options import EngineOptions
from ramet.engine.core import Engine

SECTIONS = "assignment class comparisons exceptions naming objects try types".split()  # noqa: SIM905
TOKENS = 256
SETTINGS = {
    "FP8": {"quantization": "fp8"},
    "INT8": {"quantization": "int8"},
    "FP8 KV cache": {"kv_cache_dtype": "fp8"},
    "FP8 and FP8 KV cache": {"quantization": "fp8", "kv_cache_dtype": "fp8"},
}


def distributions(engine: Engine, request_id: int, tokens: list[int]) -> torch.Tensor:
    """[positions, vocabulary]. `LLM` would build a dictionary for each position."""
    size, prompt = engine.limits.vocab_size, np.array(tokens, np.int32)
    request = EngineRequest(request_id, prompt, score_from=1, score_alternatives=size)
    found = engine.step(StepInput([request])).scores.alternatives
    logprobs = torch.from_numpy(found.logprobs)
    return torch.empty_like(logprobs).scatter_(1, torch.from_numpy(found.token_ids), logprobs)


def perplexity(logprobs: torch.Tensor, targets: torch.Tensor) -> float:
    return float(logprobs.gather(1, targets[:, None]).mean().neg().exp())


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    name = parser.parse_args().model

    tokenizer = AutoTokenizer.from_pretrained(name)
    texts = [tokenizer(" ".join(topics[key].split())).input_ids[:TOKENS] for key in SECTIONS]
    targets = torch.tensor([token for text in texts for token in text[1:]])
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    exact = torch.cat([model(torch.tensor([text])).logits[0, :-1].log_softmax(1) for text in texts])
    del model
    baseline = perplexity(exact, targets)
    print(f"float32: perplexity {baseline:.3f} on {len(targets)} tokens")

    for label, settings in SETTINGS.items():
        options = EngineOptions(model=name, dtype="float32", async_scheduling=False, **settings)
        with closing(Engine(options)) as engine:
            rounded = torch.cat([distributions(engine, *numbered) for numbered in enumerate(texts)])
        rise = perplexity(rounded, targets) / baseline - 1
        divergence = (exact.exp() * (exact - rounded)).sum(1).mean()
        print(f"{label:22} perplexity {rise:+.2%}  KL {divergence:.4f}", flush=True)


if __name__ == "__main__":
    main()
