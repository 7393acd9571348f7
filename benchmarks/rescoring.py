"""Scores an engine's samples again with Transformers, in float32 and in the checkpoint's dtype."""

from dataclasses import dataclass

import numpy as np
import torch
from transformers import AutoModelForCausalLM

ALLOWED_RATIO = 1.25


@dataclass(frozen=True)
class Sample:
    """`logprobs` are of the tokens of `output`, or else of `labels` after the prompt."""

    prompt: list[int]
    logprobs: list[float]
    output: list[int] | None = None
    labels: list[int] | None = None


@torch.inference_mode()
def rescore(model, samples: list[Sample]) -> np.ndarray:
    scores = []
    for sample in samples:
        output = sample.output or []
        token_ids = torch.tensor([sample.prompt + output[:-1]], device=model.device)
        logits = model(token_ids, logits_to_keep=max(len(output), 1), use_cache=False).logits[0]
        logprobs = logits.float().log_softmax(1)
        scores.append(
            logprobs[range(len(output)), output] if output else logprobs[0, sample.labels]
        )
    return torch.cat(scores).cpu().numpy()


def compare(folder, groups: dict[str, list[Sample]], device="cuda") -> dict[str, dict[str, float]]:
    """For each group, the engine's and Transformers' logprob errors against float32."""
    model = AutoModelForCausalLM.from_pretrained(folder).to(device)
    theirs = {name: rescore(model, samples) for name, samples in groups.items()}
    model.float()
    errors = {}
    for name, samples in groups.items():
        exact = rescore(model, samples)
        our_error = np.abs(np.concatenate([sample.logprobs for sample in samples]) - exact)
        their_error = np.abs(theirs[name] - exact)
        errors[name] = {
            "mean": float(our_error.mean()),
            "max": float(our_error.max()),
            "transformers_mean": float(their_error.mean()),
            "transformers_max": float(their_error.max()),
        }
    return errors


def agrees(errors: dict[str, float]) -> bool:
    """The mean is the measure; the maximum, which is noisier, catches a single wrong token."""
    return (
        errors["mean"] <= ALLOWED_RATIO * errors["transformers_mean"]
        and errors["max"] <= 2 * errors["transformers_max"]
    )
