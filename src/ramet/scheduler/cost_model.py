"""Predicts a step's time on the device from its size, fitted to the times measured so far."""

from bisect import bisect
from typing import NamedTuple

import numpy as np

from ramet.api.messages import Floats, Ints

# Products are bound by memory with few tokens and by arithmetic with many, and the bend between
# differs by model and device. Each of these token counts may be a bend.
BENDS = (0, 16, 64, 128, 256, 512)
FORGETTING = 0.9995  # A step's weight halves in about 1,400 further steps.


class Work(NamedTuple):
    tokens: int = 0
    reads: int = 0  # Positions whose logits are computed.
    decode_slots: int = 0  # The decodes' contexts, counting a shared span once.
    prefill_pairs: int = 0  # Of a prefill's query and a key.

    def features(self) -> list[int]:
        bent = [self.tokens - bend if self.tokens > bend else 0 for bend in BENDS]
        return [1, self.reads, self.decode_slots, self.prefill_pairs, *bent]


def chunk_work(start: int, count: int, first_read: int) -> tuple[int, int]:
    """The reads and the pairs of `count` prompt tokens from position `start`."""
    end = start + count
    reads = count if first_read <= start else end - first_read if end > first_read else 0
    return reads, count * (start + end + 1) // 2


class CostModel:
    """Least squares on relative error. No cost is negative, so more work never seems cheaper."""

    def __init__(self) -> None:
        size = len(Work().features())
        self._gram: Floats = np.zeros((size, size))
        self._moments: Floats = np.zeros(size)
        self._costs = [0.0] * size
        self._lines = [(0.0, 0.0)] * len(BENDS)  # From each bend on: a step's cost, and a token's.
        self._unfitted = 0  # Steps observed since the last fit.
        self._most_tokens = self._most_reads = 0

    def observe(self, work: Work, seconds: float) -> None:
        scaled = np.array(work.features()) / max(seconds, 1e-7)
        self._gram *= FORGETTING
        self._gram += scaled[:, None] * scaled
        self._moments = FORGETTING * self._moments + scaled
        self._unfitted += 1
        self._most_tokens = max(self._most_tokens, work.tokens)
        self._most_reads = max(self._most_reads, work.reads)

    @property
    def most_predictable(self) -> int:
        """In tokens. Far beyond the steps that were measured, a prediction is only a guess."""
        return 2 * self._most_tokens + BENDS[1]

    def seconds(self, work: Work) -> float:
        self.refit()
        return self.predict(*work)

    def seconds_with_drafts(self, decodes: Work, draft_tokens: Ints) -> Floats:
        """For each count, ascending. The fit may be a step old: the device waits for this."""
        if self._unfitted > 1:
            self.refit()
        tokens = decodes.tokens + draft_tokens
        # While every step has had as many reads, their cost cannot be told from a step's own.
        # Counting further ones as free makes it try them, and so learn it.
        most_reads = max(self._most_reads, decodes.reads)
        bends = sorted({*BENDS, most_reads, int(tokens[-1])})
        at_bends = [self.predict(n, min(n, most_reads), decodes.decode_slots, 0) for n in bends]
        return np.interp(tokens, bends, at_bends)

    def refit(self) -> None:
        """Non-negative least squares: drop the most negative cost until none is left."""
        if not self._unfitted:
            return
        scale = np.sqrt(self._gram.diagonal())
        used = scale.nonzero()[0]
        costs = np.zeros(len(scale))
        while len(used):
            gram = self._gram[np.ix_(used, used)] / np.outer(scale[used], scale[used])
            solution = np.linalg.solve(
                gram + 1e-7 * np.eye(len(used)), self._moments[used] / scale[used]
            )
            if solution.min() >= 0:
                costs[used] = solution / scale[used]
                break
            used = np.delete(used, solution.argmin())
        self._costs, self._unfitted = costs.tolist(), 0
        bent = costs[-len(BENDS) :]
        fixed = costs[0] - (bent * BENDS).cumsum()
        self._lines = list(zip(fixed.tolist(), bent.cumsum().tolist(), strict=True))

    def predict(self, tokens: int, reads: int, decode_slots: int, pairs: int) -> float:
        """By the last fit."""
        costs, (fixed, each) = self._costs, self._lines[bisect(BENDS, tokens) - 1]
        return fixed + each * tokens + costs[1] * reads + costs[2] * decode_slots + costs[3] * pairs
