"""Meets prefill's share of the device's time inside mixed steps, and moves an auto share."""

import bisect
import math
from dataclasses import dataclass
from functools import partial

from ramet.api.fairness import HALF_LIVES, PrefillShare
from ramet.scheduler.cost_model import CostModel, Work, chunk_work

AUTO_START, AUTO_LOW, AUTO_HIGH = 0.4, 0.2, 0.8
EVEN_PRESSURE = 1.1  # An auto share holds still while the two pressures are within this factor.
# Errors are made good over several steps, and never by a step much longer than its allowance.
REPAID_PER_STEP = 0.1
MAX_CREDIT = 1.5  # In allowances.
MAX_DEBT = 8.0


@dataclass(frozen=True, slots=True)
class Charge:
    """What a step was sent with. It settles by this, whatever has changed since."""

    work: Work
    decodes_alone: Work
    share: float | None  # None unless a share was on, and both a decode and a prefill could run.


class StepBudget:
    """The tokens and the time that a step has left for prefill."""

    def __init__(self, model: CostModel, decodes: Work, tokens: int, seconds: float) -> None:
        self._model = model
        self._used, self._reads, self._decode_slots, self._pairs = decodes
        self.tokens = tokens
        self._deadline = model.seconds(decodes) + seconds if seconds < math.inf else None

    @property
    def work(self) -> Work:
        return Work(self._used, self._reads, self._decode_slots, self._pairs)

    def grant(self, start: int, wanted: int, first_read: int, lanes_left: int) -> int:
        """Take up to `wanted` tokens from position `start`, within one lane's part."""
        count = min(wanted, -(-self.tokens // lanes_left))
        if self._deadline is not None:
            limit = self._deadline
            if lanes_left > 1:
                limit -= (limit - self._seconds_with(0, 0, 0)) * (1 - 1 / lanes_left)
            if self._seconds_with(start, count, first_read) > limit:
                count = self._fit_in_time(limit, start, count, first_read)
        reads, pairs = chunk_work(start, count, first_read)
        self._used += count
        self._reads += reads
        self._pairs += pairs
        self.tokens -= count
        return count

    def _fit_in_time(self, limit: float, start: int, too_many: int, first_read: int) -> int:
        seconds = partial(self._seconds_with, start, first_read=first_read)
        count = bisect.bisect(range(1, too_many), limit, key=seconds)
        excess = _excess_over_round_size(self._used + count)
        count -= excess if 4 * excess <= count else 0
        # A first token always runs, or a share too small for one would never be used.
        return count or int(too_many > 0 and not self._pairs and limit > seconds(0))

    def _seconds_with(self, start: int, count: int, first_read: int) -> float:
        model, tokens = self._model, self._used + count
        if count and tokens > model.most_predictable:
            return math.inf
        reads, pairs = chunk_work(start, count, first_read)
        return model.predict(tokens, self._reads + reads, self._decode_slots, self._pairs + pairs)


class ComputeShare:
    def __init__(self, settings: PrefillShare) -> None:
        self.model = CostModel()
        self.clock = 0.0  # Seconds that the device has run. Idle time is not in it.
        self.prefill_pressure = self.decode_pressure = 0.0
        self.settings = PrefillShare()
        self.share: float | None = None
        self.configure(settings)

    def configure(self, settings: PrefillShare) -> None:
        given = settings.prefill_compute_share
        if given != "auto":
            self.share = given
        elif self.settings.prefill_compute_share != "auto":
            self.share = AUTO_START
        self.settings = settings
        self._credit = 0.0  # Seconds that prefill is owed.

    @property
    def half_life(self) -> float | None:
        if self.settings.prefill_compute_share != "auto":
            return None
        given = self.settings.prefill_compute_half_life or "smooth"
        return HALF_LIVES[given] if isinstance(given, str) else given

    def budget(self, decodes: Work, step_tokens: int) -> StepBudget:
        seconds = math.inf
        if self.share and decodes.tokens:
            allowance = self.share / (1 - self.share) * self.model.seconds(decodes)
            seconds = allowance + REPAID_PER_STEP * self._credit
        return StepBudget(self.model, decodes, step_tokens - decodes.tokens, seconds)

    def settle(self, charge: Charge, seconds: float) -> float:
        """Account for a step that took `seconds`. Returns prefill's part of them."""
        self.clock += seconds
        self.model.observe(charge.work, seconds)
        if charge.work == charge.decodes_alone:
            decoding = seconds
        elif charge.decodes_alone.tokens:
            decoding = min(self.model.seconds(charge.decodes_alone), seconds)
        else:
            decoding = 0.0
        self.decode_pressure = seconds / decoding if decoding else 0.0
        if charge.share is None:
            self._credit = 0.0
        else:
            allowance = charge.share / (1 - charge.share) * decoding
            # A token dearer than the allowance is paid for by steps without prefill.
            debt = max(MAX_DEBT * allowance, 2 * self.model.seconds(Work(1)))
            owed = self._credit + allowance - (seconds - decoding)
            self._credit = min(max(owed, -debt), MAX_CREDIT * allowance)
            self._follow_pressure(seconds)
        return seconds - decoding

    def _follow_pressure(self, seconds: float) -> None:
        if self.half_life is None or self.share is None:
            return
        if self.prefill_pressure > EVEN_PRESSURE * self.decode_pressure:
            goal = AUTO_HIGH
        elif self.decode_pressure > EVEN_PRESSURE * self.prefill_pressure:
            goal = AUTO_LOW
        else:
            return
        self.share = goal + (self.share - goal) * 0.5 ** (seconds / self.half_life)


def _excess_over_round_size(tokens: int) -> int:
    """A step whose size has three significant bits fills its CUDA graph and its products' tiles."""
    return tokens % (1 << max(tokens.bit_length() - 3, 0))
