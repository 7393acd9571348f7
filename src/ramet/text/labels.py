"""Labels given as text, resolved to the whole tokens that spell them."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from ramet.api.errors import InvalidInputError
from ramet.api.ragged import run_starts
from ramet.api.results import LabelScores
from ramet.text.spellings import word_spellings
from ramet.text.tokenizer import Tokenizer, check_unicode

Label = str | Collection[str]
"""A word, in its usual cases and with or without a leading space; or exactly these spellings.

A lone capital letter counts in upper case only."""


def are_text(labels: Any) -> bool:
    """Whether `labels` starts with a word or with spellings, and not with a token id."""
    if not (isinstance(labels, list | tuple) and labels):
        return False
    first = labels[0]
    spellings = first if isinstance(first, list | tuple | set | frozenset) else [first]
    return all(isinstance(spelling, str) for spelling in spellings)


class Labels:
    """Spellings that take several tokens are left out: their first token is another word's too."""

    def __init__(self, tokenizer: Tokenizer, labels: Sequence[Label]) -> None:
        owners: dict[int, int] = {}
        for place, label in enumerate(labels):
            spelled = {
                token_id: spelling
                for spelling in _spellings(label)
                for token_id in tokenizer.tokens_spelled(spelling)
            }
            if not spelled:
                raise InvalidInputError(f"label {label!r} has no spelling that is a single token")
            for token_id in sorted(spelled):
                if (owner := owners.setdefault(token_id, place)) != place:
                    raise InvalidInputError(
                        f"labels {labels[owner]!r} and {label!r} "
                        f"share the token {spelled[token_id]!r}"
                    )
        self.token_ids = list(owners)
        self._starts = run_starts(np.bincount(list(owners.values())))

    def sum_spellings(self, scores: LabelScores) -> LabelScores:
        """From a column for each of `token_ids` to a column for each label."""
        return LabelScores(
            np.logaddexp.reduceat(scores.logprobs, self._starts, axis=1),
            np.logaddexp.reduceat(scores.logits, self._starts, axis=1),
        )


def _spellings(label: Any) -> Collection[str]:
    given = [label] if isinstance(label, str) else label
    if not isinstance(given, Collection) or not all(isinstance(s, str) and s for s in given):
        raise InvalidInputError(f"label {label!r:.60} must be a word or a list of spellings")
    check_unicode("".join(given), f"label {label!r:.60}")
    return word_spellings(label.strip(" ") or label) if isinstance(label, str) else given
