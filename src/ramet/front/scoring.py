"""Jobs that score tokens and generate nothing."""

import numpy as np
from numpy.typing import NDArray

from ramet.api.messages import EngineRequest, Floats, Scores
from ramet.api.results import LabelScores
from ramet.front.job import Job
from ramet.text.labels import Labels


class LabelJob(Job[LabelScores]):
    def __init__(
        self, requests: list[EngineRequest], labels: int, spelled: Labels | None = None
    ) -> None:
        super().__init__(requests)
        self._spelled = spelled
        shape = (len(requests), labels)
        self._scores = LabelScores(np.empty(shape, np.float32), np.empty(shape, np.float32))

    def add_scores(self, index: int, scores: Scores, span: slice) -> None:
        self._scores.logprobs[index] = scores.logprobs[span]
        self._scores.logits[index] = scores.logits[span]

    def _result(self) -> LabelScores:
        return self._spelled.sum_spellings(self._scores) if self._spelled else self._scores


class ContinuationJob(Job[list[NDArray[np.float32]]]):
    def __init__(self, requests: list[EngineRequest]) -> None:
        super().__init__(requests)
        self._logprobs = [np.empty(0, np.float32)] * len(requests)

    def add_scores(self, index: int, scores: Scores, span: slice) -> None:
        earlier = self._logprobs[index][: scores.places[span][0]]
        pieces: tuple[Floats, Floats] = (earlier, scores.logprobs[span])
        self._logprobs[index] = np.concatenate(pieces, dtype=np.float32)

    def _result(self) -> list[NDArray[np.float32]]:
        return self._logprobs
