"""Chooses how many of its draft tokens each request verifies.

The choice never depends on what the model will draw, so it changes speed and nothing else.
"""

from dataclasses import dataclass, replace

import numpy as np

from ramet.api.messages import Floats, Ints
from ramet.api.ragged import expand_runs
from ramet.api.speculation import SpeculativeConfig
from ramet.scheduler.cost_model import CostModel, Work
from ramet.scheduler.sequence import Sequence

PRIOR_ACCEPTANCE = np.array([0.3, 0.5, 0.75, 0.9])  # Of one token, by the draft's confidence.
PRIOR_WEIGHT = 8.0  # In verified tokens. A request's own record is weighed against as many.
FORGETTING = 0.9  # Of a request's record, at each of its drafts.
SLOW_FORGETTING = 0.995  # Of the record of all requests, at each choice.
LEAST_GAIN = 1.03  # Below this, a predicted speed-up is within the model's error.
BUDGETS_TRIED = 8


@dataclass(frozen=True, slots=True)
class Draft:
    tokens: Ints
    confidence: int  # An index into PRIOR_ACCEPTANCE.


class Horizons:
    def __init__(self, config: SpeculativeConfig, model: CostModel) -> None:
        self._policy, self._model = config.horizon, model
        self._accepted = np.zeros(len(PRIOR_ACCEPTANCE))
        self._tried = np.zeros(len(PRIOR_ACCEPTANCE))

    def is_auto(self, sequence: Sequence) -> bool:
        params = sequence.request.params
        assert params
        unset = params.speculation_horizon is None and not params.structured_outputs
        return unset and self._policy == "auto"

    def choose(self, drafts: dict[Sequence, Draft], decodes: Work, pause: float) -> Ints:
        """`pause` is the time that the device would idle if the step had any drafts."""
        is_auto = np.array([self.is_auto(sequence) for sequence in drafts])
        counts = np.array([
            0 if auto else self._given(sequence, len(draft.tokens))
            for auto, (sequence, draft) in zip(is_auto, drafts.items(), strict=True)
        ])  # fmt: skip
        if is_auto.any():
            self._accepted *= SLOW_FORGETTING
            self._tried *= SLOW_FORGETTING
            chances = np.array([self._chance(*pair) for pair in drafts.items()])
            lengths = np.array([len(draft.tokens) for draft in drafts.values()])
            owner, place = expand_runs(np.where(is_auto, lengths, counts))
            survival, open_to_choice = chances[owner] ** (place + 1), is_auto[owner]
            order = open_to_choice.nonzero()[0][(-survival[open_to_choice]).argsort(kind="stable")]
            certain = decodes.tokens + survival[~open_to_choice].sum()
            given = int(counts.sum())
            budget = self._best_budget(survival[order], certain, decodes, given, pause)
            counts += np.bincount(owner[order[:budget]], minlength=len(counts))
        return counts

    def record(self, sequence: Sequence, draft: Draft, verified: int, accepted: int) -> None:
        tried = min(accepted + 1, verified)  # Nothing is learnt past the first rejection.
        self._accepted[draft.confidence] += accepted
        self._tried[draft.confidence] += tried
        sequence.accepted_drafts = FORGETTING * sequence.accepted_drafts + accepted
        sequence.tried_drafts = FORGETTING * sequence.tried_drafts + tried

    def _given(self, sequence: Sequence, length: int) -> int:
        params = sequence.request.params
        assert params
        if params.speculation_horizon is not None:
            return min(params.speculation_horizon, length)
        if params.structured_outputs or isinstance(self._policy, str):
            return length
        return min(max(int(self._policy(sequence.request, length)), 0), length)

    def _chance(self, sequence: Sequence, draft: Draft) -> float:
        """That one token is accepted, given that those before it are."""
        level = draft.confidence
        prior = PRIOR_WEIGHT * PRIOR_ACCEPTANCE[level]
        usual = (self._accepted[level] + prior) / (self._tried[level] + PRIOR_WEIGHT)
        return float(sequence.accepted_drafts + PRIOR_WEIGHT * usual) / (
            sequence.tried_drafts + PRIOR_WEIGHT
        )

    def _best_budget(
        self, survival: Floats, certain: float, decodes: Work, given: int, pause: float
    ) -> int:
        """How many of the likeliest draft tokens give the most tokens a second."""

        def seconds(extra: int) -> float:
            tokens = decodes.tokens + extra
            # While every step has had as many reads, their cost cannot be told from a step's own.
            # Counting further ones as free makes it try them, and so learn it.
            reads = min(tokens, max(self._model.most_reads, decodes.reads))
            work = replace(decodes, tokens=tokens, reads=reads)
            return max(self._model.seconds(work), 1e-9) + (pause if extra else 0.0)

        gains = survival.cumsum()
        budgets = {round(len(gains) ** (step / BUDGETS_TRIED)) for step in range(BUDGETS_TRIED + 1)}
        rates = {
            budget: (certain + gains[budget - 1]) / seconds(given + budget) for budget in budgets
        }
        rates[0] = LEAST_GAIN * certain / seconds(given)
        return max(rates, key=rates.__getitem__)
