"""Makes one query's new list from its first-stage list and the model's ranking of the top of it."""

from collections.abc import Iterable, Iterator

import numpy as np

from ramet.rerank.files.trec import Scored
from ramet.rerank.labels import Doubles
from ramet.rerank.results import Ranking

_LEAST_GAP = 1e-6  # Relative, and wide enough for trec_eval, which reads scores as float32.


def merge(first_stage: Scored, ranking: Ranking, fuse: float) -> Scored:
    """Scores strictly fall, because evaluation sorts by score and ignores rank."""
    documents, hits = list(first_stage), [*ranking, *ranking.rest]
    indices, scores = np.array([hit.index for hit in hits]), np.array([hit.score for hit in hits])
    if fuse:
        earlier = np.array(list(first_stage.values()))[indices]
        scores = _z_scores(scores) + fuse * _z_scores(earlier)
    order = np.argsort(-scores, kind="stable")
    below = np.arange(len(hits), len(documents))
    all_scores = np.concatenate([scores[order], scores.min() - 1 - (below - len(hits))])
    listed = [documents[index] for index in np.concatenate([indices[order], below])]
    return dict(zip(listed, _strictly_falling(all_scores.tolist()), strict=True))


def _z_scores(scores: Doubles) -> Doubles:
    return (scores - scores.mean()) / scores.std() if np.ptp(scores) else np.zeros(len(scores))


def _strictly_falling(scores: Iterable[float]) -> Iterator[float]:
    ceiling = float("inf")
    for score in scores:
        yield (score := min(score, ceiling))
        ceiling = score - _LEAST_GAP * max(1.0, abs(score))
