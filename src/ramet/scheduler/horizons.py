"""Chooses how many of its draft tokens each request verifies.

An output is the model's own draws whatever is verified, so the choice changes only speed.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ramet.api.errors import EngineError
from ramet.api.messages import EngineRequest, Floats, Ints
from ramet.api.speculation import SpeculativeConfig
from ramet.scheduler.cost_model import CostModel, Work
from ramet.scheduler.rows import Rows

PRIOR_ACCEPTANCE = np.array([0.3, 0.5, 0.75, 0.9])  # Of one token, by its confidence.
PRIOR_WEIGHT = 8.0  # In verified tokens.
OWN_PRIOR_WEIGHT = 4.0  # A request starts as if so many tokens had been expected and accepted.
MOST_CHANCE = 0.98
FORGETTING = 0.9  # Of a request's record, at each of its drafts.
SLOW_FORGETTING = 0.995  # Of the record of all requests, at each choice.
LEAST_GAIN = 1.03  # Below this, a predicted speed-up is within the model's error.


@dataclass(frozen=True, slots=True)
class Drafts:
    """One for each of some decoding rows. None is empty."""

    rows: Ints  # [drafts]
    lengths: Ints  # [drafts]
    tokens: Ints  # [drafts, num_speculative_tokens]
    confidences: Ints  # Like `tokens`: indices into PRIOR_ACCEPTANCE.


class Horizons:
    def __init__(self, config: SpeculativeConfig, model: CostModel, rows: Rows) -> None:
        self._policy, self._model, self._rows = config.horizon, model, rows
        self._places = np.arange(config.num_speculative_tokens)
        self._accepted = np.zeros(len(PRIOR_ACCEPTANCE))
        self._tried = np.zeros(len(PRIOR_ACCEPTANCE))

    def choose(self, drafts: Drafts, decodes: Work, pause: float) -> Ints:
        """`pause` is the time that a step loses if it has any drafts."""
        fixed = self._rows.horizon[drafts.rows]
        counts = np.where(fixed < 0, drafts.lengths, np.minimum(fixed, drafts.lengths))
        unset = (fixed < 0) & ~self._rows.constrained[drafts.rows]
        if callable(self._policy):
            for index in unset.nonzero()[0].tolist():
                request, length = self._rows.sequences[drafts.rows[index]].request, counts[index]
                counts[index] = self._ask(self._policy, request, int(length))
        elif unset.any():
            return self._choose_for_speed(drafts, counts, unset, decodes, pause)
        return counts

    def record(self, drafts: Drafts, horizons: Ints, accepted: Ints) -> None:
        if len(cut := ((accepted == horizons) & (horizons < drafts.lengths)).nonzero()[0]):
            # The token drawn after a horizon tests the next draft token too, at no cost.
            rows, horizons, accepted = drafts.rows[cut], horizons.copy(), accepted.copy()
            newest = self._rows.tokens[rows, self._rows.length[rows] - 1]
            accepted[cut] += drafts.tokens[cut, horizons[cut]] == newest
            horizons[cut] += 1
        # Nothing is learnt past the first rejection.
        tried = self._places < np.minimum(accepted + 1, horizons)[:, None]
        right, levels = self._places < accepted[:, None], len(PRIOR_ACCEPTANCE)
        expected = (self._usual()[drafts.confidences] * tried).sum(1)
        self._accepted += np.bincount(drafts.confidences[right], minlength=levels)
        self._tried += np.bincount(drafts.confidences[tried], minlength=levels)
        record = self._rows.draft_record
        record[:, drafts.rows] = FORGETTING * record[:, drafts.rows] + (accepted, expected)

    def _ask(self, policy: Callable[..., int], request: EngineRequest, length: int) -> int:
        try:
            return int(min(max(policy(request, length), 0), length))
        except Exception as error:
            failure = self._rows.failures[request.request_id] = EngineError(
                f"speculative_config's horizon function gave no number for a draft of {length} "
                f"tokens: {type(error).__name__}: {error}"
            )
            failure.__cause__ = error
            return 0

    def _usual(self) -> Floats:
        """By confidence, the chance that a token is accepted if those before it are."""
        usual: Floats = self._accepted + PRIOR_WEIGHT * PRIOR_ACCEPTANCE
        return usual / (self._tried + PRIOR_WEIGHT)

    def _choose_for_speed(
        self, drafts: Drafts, most: Ints, is_auto: NDArray[np.bool_], decodes: Work, pause: float
    ) -> Ints:
        """Verify as many of the batch's likeliest tokens as give the most tokens a second."""
        self._accepted *= SLOW_FORGETTING
        self._tried *= SLOW_FORGETTING
        accepted, expected = self._rows.draft_record[:, drafts.rows, None] + OWN_PRIOR_WEIGHT
        chances = np.minimum(self._usual()[drafts.confidences] * (accepted / expected), MOST_CHANCE)
        survival = chances.cumprod(1) * (self._places < most[:, None])
        counts = most * ~is_auto
        given, certain = int(counts.sum()), float(decodes.tokens)
        if given:
            certain += survival[~is_auto].sum()
            survival[~is_auto] = 0
        open_to_choice = survival.ravel()
        order = (-open_to_choice).argsort(kind="stable")[: np.count_nonzero(open_to_choice)]
        tokens = np.concatenate([[certain], open_to_choice[order]]).cumsum()
        seconds = self._model.seconds_with_drafts(decodes, np.arange(given, given + len(tokens)))
        seconds[0 if given else 1 :] += pause
        rates = tokens / np.maximum(seconds, 1e-9)
        rates[0] *= LEAST_GAIN
        owners = order[: rates.argmax()] // len(self._places)
        return counts + np.bincount(owners, minlength=len(counts))
