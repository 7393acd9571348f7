"""Flat arrays that hold one run of values for each owner."""

from collections.abc import Iterator
from itertools import accumulate, pairwise, starmap

import numpy as np

from ramet.api.messages import Ints


def run_starts(counts: Ints) -> Ints:
    """Where each run begins: [2, 0, 3] gives [0, 2, 2]."""
    return counts.cumsum() - counts


def run_spans(counts: Ints) -> Iterator[slice]:
    return starmap(slice, pairwise(accumulate(counts.tolist(), initial=0)))


def expand_runs(counts: Ints) -> tuple[Ints, Ints]:
    """Each value's owner and its place in the run: [2, 0, 1] gives [0, 0, 2] and [0, 1, 0]."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - run_starts(counts)[owners]
