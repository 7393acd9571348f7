"""Labels for `score_labels`, and what can be read from their scores.

Everything is worked out from logits in float64, so unlikely labels never divide by zero.
"""

import string
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from ramet.api.errors import InvalidInputError
from ramet.api.results import LabelScores
from ramet.text.spellings import letter_spellings

Doubles = NDArray[np.float64]


def rating_labels(max_rating: int = 5) -> list[str]:
    """The ratings from 0 up, so that each label's place is its value."""
    return [str(rating) for rating in range(max_rating + 1)]


def letter_labels(letters: Iterable[str] = string.ascii_uppercase) -> list[tuple[str, ...]]:
    """Each letter in the given case only, also with a leading space or a bracket."""
    return [letter_spellings(letter) for letter in letters]


def label_mass(scores: LabelScores) -> Doubles:
    """[prompts]: the probability that the next token is any of the labels."""
    return np.exp(scores.logprobs, dtype=np.float64).sum(axis=1)


def distribution(scores: LabelScores) -> Doubles:
    """[prompts, labels]: each label's probability among the labels."""
    logits = scores.logits.astype(np.float64)
    return np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))


def share(scores: LabelScores, chosen: Iterable[int] = (0,)) -> Doubles:
    """[prompts]: the probability of the labels at the places `chosen`, among the labels."""
    return sigmoid(log_odds(scores, chosen))


def log_odds(scores: LabelScores, chosen: Iterable[int] = (0,)) -> Doubles:
    """[prompts]: the logit of `share`, which still orders prompts whose shares round to 1."""
    places, chosen = range(scores.logits.shape[1]), set(chosen)
    if not set() < chosen < set(places):
        raise InvalidInputError(
            f"choose some but not all of the labels 0 to {places[-1]}, not {sorted(chosen)}"
        )
    return weighted_log_odds(scores, np.array([float(place in chosen) for place in places]))


def expected_rating(scores: LabelScores) -> Doubles:
    """[prompts]: the mean rating under `distribution`, for the labels of `rating_labels`."""
    return distribution(scores) @ np.arange(scores.logits.shape[1], dtype=np.float64)


def weighted_log_odds(scores: LabelScores, weights: Doubles) -> Doubles:
    """[prompts]: the logit of the expected weight, where each label has one from 0 to 1."""
    with np.errstate(divide="ignore"):
        in_favour, against = np.log(weights), np.log1p(-weights)
    total = np.logaddexp.reduce
    odds = total(scores.logits + in_favour, axis=1) - total(scores.logits + against, axis=1)
    return np.asarray(odds)


def sigmoid(values: Doubles) -> Doubles:
    return np.exp(-np.logaddexp(0.0, -values))
