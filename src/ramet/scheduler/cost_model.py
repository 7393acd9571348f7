"""Predicts a step's time on the device from its size, fitted to the times measured so far."""

from dataclasses import dataclass

import numpy as np

from ramet.api.messages import Floats

# Products are bound by memory with few tokens and by arithmetic with many, and the bend between
# differs by model and device. Each of these token counts may be a bend.
BENDS = (0, 16, 64, 128, 256, 512)
FORGETTING = 0.9995  # A step's weight halves in about 1,400 further steps.


@dataclass(frozen=True, slots=True)
class Work:
    tokens: int = 0
    reads: int = 0  # Positions whose logits are computed.
    decode_slots: int = 0  # The decodes' contexts, counting a shared span once.
    prefill_pairs: int = 0  # Of a prefill's query and a key.

    def with_chunk(self, start: int, count: int, first_read: int) -> "Work":
        return Work(
            self.tokens + count,
            self.reads + max(start + count - max(start, first_read), 0),
            self.decode_slots,
            self.prefill_pairs + count * (2 * start + count + 1) // 2,
        )

    def features(self) -> list[int]:
        bent = [max(self.tokens - bend, 0) for bend in BENDS]
        return [1, self.reads, self.decode_slots, self.prefill_pairs, *bent]


class CostModel:
    """Least squares on relative error. No cost is negative, so more work never seems cheaper."""

    def __init__(self) -> None:
        size = len(Work().features())
        self._gram: Floats = np.zeros((size, size))
        self._moments: Floats = np.zeros(size)
        self._costs = [0.0] * size
        self._fitted = True
        self._most_tokens = 0
        self.most_reads = 0

    def observe(self, work: Work, seconds: float) -> None:
        scaled = np.array(work.features()) / max(seconds, 1e-7)
        self._gram *= FORGETTING
        self._gram += scaled[:, None] * scaled
        self._moments = FORGETTING * self._moments + scaled
        self._fitted = False
        self._most_tokens = max(self._most_tokens, work.tokens)
        self.most_reads = max(self.most_reads, work.reads)

    def has_seen_the_like_of(self, work: Work) -> bool:
        """Far beyond the steps that were measured, a prediction is only a guess."""
        return work.tokens <= 2 * self._most_tokens + BENDS[1]

    def seconds(self, work: Work) -> float:
        if not self._fitted:
            self._fit()
        return sum(cost * amount for cost, amount in zip(self._costs, work.features(), strict=True))

    def _fit(self) -> None:
        """Non-negative least squares: drop the most negative cost until none is left."""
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
        self._costs, self._fitted = costs.tolist(), True
