"""Joins several steps' tokens, so that a front door handles each request once for all of them."""

from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter

import numpy as np

from ramet.api.messages import Alternatives, Tokens


def merge_tokens(parts: Sequence[Tokens]) -> list[Tokens]:
    """One message for each version of the weights, in order."""
    return [_merge(list(run)) for _, run in groupby(parts, attrgetter("weight_version"))]


def _merge(parts: Sequence[Tokens]) -> Tokens:
    """One entry for each request: its tokens in order, and its latest state."""
    if len(parts) == 1:
        return parts[0]
    entry_ids = np.concatenate([part.request_ids for part in parts])
    entry_counts = np.concatenate([part.counts for part in parts])
    by_request = entry_ids.argsort(kind="stable")
    starts = np.flatnonzero(np.diff(entry_ids[by_request], prepend=-1))
    latest = by_request[np.append(starts[1:], len(by_request)) - 1]
    order = entry_ids.repeat(entry_counts).argsort(kind="stable")
    alternatives = _join_alternatives(parts, len(order))
    return Tokens(
        entry_ids[latest],
        np.add.reduceat(entry_counts[by_request], starts),
        np.concatenate([part.finishes for part in parts])[latest],
        np.concatenate([part.cached_tokens for part in parts])[latest],
        np.concatenate([part.token_ids for part in parts])[order],
        np.concatenate([part.logprobs for part in parts])[order],
        alternatives and alternatives.at(order),
        parts[0].weight_version,
    )


def _join_alternatives(parts: Sequence[Tokens], tokens: int) -> Alternatives | None:
    """Padded to the widest. No request reads more columns than its own step had."""
    widths = [part.alternatives.token_ids.shape[1] for part in parts if part.alternatives]
    if not widths:
        return None
    shape = tokens, max(widths)
    joined = Alternatives(np.zeros(shape, np.int32), np.zeros(shape, np.float32))
    start = 0
    for part in parts:
        rows = slice(start, start := start + len(part.token_ids))
        if (found := part.alternatives) is not None:
            joined.token_ids[rows, : found.token_ids.shape[1]] = found.token_ids
            joined.logprobs[rows, : found.logprobs.shape[1]] = found.logprobs
    return joined
