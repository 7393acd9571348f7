"""Corrects a loss for samples that came from a slightly different model than the trainer's."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ramet.api.errors import InvalidInputError

DEFAULT_CAP = 2.0


@dataclass(frozen=True, slots=True)
class Mismatch:
    """How far the rollout's model is from the trainer's, over the tokens that count."""

    kl: float
    """KL(rollout, trainer) a token, as the mean of r - 1 - log r, which is never negative."""
    mean_logprob_gap: float
    max_logprob_gap: float
    mean_weight: float
    truncated_share: float
    """The share of tokens whose ratio was above the cap."""
    effective_share: float
    """The effective sample size over the number of tokens: 1 if all weights are equal."""


@torch.no_grad()
def importance_weights(
    trainer_logprobs: Tensor,
    rollout_logprobs: Tensor,
    mask: Tensor | None = None,
    cap: float = DEFAULT_CAP,
) -> tuple[Tensor, Mismatch]:
    """min(p_trainer / p_rollout, cap) for each sampled token, to multiply its loss by.

    The weights are float32, carry no gradient, and are 0 where `mask` is 0.
    """
    check_cap(cap)
    trainer = torch.as_tensor(trainer_logprobs, dtype=torch.float32)
    rollout = torch.as_tensor(rollout_logprobs, dtype=torch.float32, device=trainer.device)
    counted = torch.as_tensor(torch.ones_like(trainer) if mask is None else mask).to(trainer) != 0
    if not trainer.shape == rollout.shape == counted.shape:
        raise InvalidInputError(
            f"trainer_logprobs, rollout_logprobs and mask must have one shape, but have "
            f"{list(trainer.shape)}, {list(rollout.shape)} and {list(counted.shape)}"
        )
    for name, logprobs in (("trainer_logprobs", trainer), ("rollout_logprobs", rollout)):
        if not logprobs[counted].isfinite().all():
            raise InvalidInputError(f"{name} holds NaN or infinity outside the masked positions")
    log_ratios = trainer - rollout
    weights = torch.where(counted, log_ratios.exp().clamp(max=cap), 0.0)
    return weights, _measure(log_ratios[counted].cpu().double(), cap)


def check_cap(cap: float) -> None:
    if not (isinstance(cap, int | float) and cap >= 1):
        raise InvalidInputError(f"the importance weights' cap must be 1 or more, not {cap!r}")


def _measure(log_ratios: Tensor, cap: float) -> Mismatch:
    if not len(log_ratios):
        return Mismatch(0.0, 0.0, 0.0, 1.0, 0.0, 1.0)
    log_weights = log_ratios.clamp(max=math.log(cap))
    relative = (log_weights - log_weights.max()).exp()  # Never all zero.
    return Mismatch(
        kl=float((log_ratios.expm1() - log_ratios).mean()),
        mean_logprob_gap=float(log_ratios.abs().mean()),
        max_logprob_gap=float(log_ratios.abs().max()),
        mean_weight=float(log_weights.exp().mean()),
        truncated_share=float((log_ratios > log_weights).double().mean()),
        effective_share=float(relative.mean().square() / relative.square().mean()),
    )
