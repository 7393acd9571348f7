"""The form that a result gives to each position's likeliest tokens."""

import math
from collections.abc import Callable
from typing import Any

from ramet.api.messages import Alternatives, Floats, Ints
from ramet.api.results import TopLogprobs

AlternativesReader = Callable[[Ints, Floats, Alternatives], list[Any]]
"""From some positions' own tokens, their logprobs and their alternatives, to an item for each."""


def as_dicts(token_ids: Ints, logprobs: Floats, likeliest: Alternatives) -> list[TopLogprobs]:
    """Tokens that a filter has ruled out are no alternatives."""
    scores = likeliest.logprobs.tolist()
    tops = list(map(dict, map(zip, likeliest.token_ids.tolist(), scores)))
    for place, row in enumerate(scores):
        if row[-1] == -math.inf:
            tops[place] = {token: s for token, s in tops[place].items() if s > -math.inf}
    return tops
