import math
from dataclasses import asdict

import pytest
import torch

from ramet import InvalidInputError
from ramet.rollout import importance_weights


def test_weights_are_truncated_ratios_and_padding_counts_for_nothing():
    trainer = torch.tensor([[0.1, 0.4], [0.8, math.nan]]).log().requires_grad_()
    rollout = torch.tensor([[0.2, 0.4], [0.1, 0.5]]).log()
    weights, mismatch = importance_weights(trainer, rollout, torch.tensor([[1, 1], [1, 0]]))
    torch.testing.assert_close(weights, torch.tensor([[0.5, 1], [2, 0]]))
    assert not weights.requires_grad
    assert asdict(mismatch) == pytest.approx(
        {
            "kl": (6.5 - math.log(4)) / 3,
            "mean_logprob_gap": math.log(16) / 3,
            "max_logprob_gap": math.log(8),
            "mean_weight": 3.5 / 3,
            "truncated_share": 1 / 3,
            "effective_share": 3.5**2 / (3 * 5.25),
        }
    )


def test_weighted_rollouts_estimate_the_trainers_mean_and_the_kl():
    trainer, rollout = torch.tensor([0.5, 0.3, 0.2]), torch.tensor([0.3, 0.3, 0.4])
    tokens = torch.tensor([0] * 3 + [1] * 3 + [2] * 4)
    weights, mismatch = importance_weights(trainer.log()[tokens], rollout.log()[tokens])
    assert float((weights * tokens).mean()) == pytest.approx(0.7)
    assert mismatch.kl == pytest.approx(float((rollout * (rollout / trainer).log()).sum()), 1e-5)


def test_extreme_ratios_and_empty_masks_give_finite_weights():
    weights, mismatch = importance_weights([0.0, -200.0], [-200.0, 0.0], cap=8)
    assert weights.tolist() == [8, 0]
    assert all(map(math.isfinite, asdict(mismatch).values()))
    weights, mismatch = importance_weights([-1.0], [-2.0], mask=[0])
    assert (weights.tolist(), mismatch.kl) == ([0], 0)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (([-1.0], [-1.0, -2.0]), r"one shape, but have \[1\], \[2\]"),
        (([-1.0], [math.nan]), "rollout_logprobs holds NaN"),
        (([-1.0], [-1.0], None, 0.5), "cap must be 1 or more"),
    ],
)
def test_bad_input_is_refused(arguments, cause):
    with pytest.raises(InvalidInputError, match=cause):
        importance_weights(*arguments)
