"""The list of work that attention runs, built on the host without torch.

An item is some neighbouring queries against one range of positions in one row's slot table. A
query that is in several items gets a partial result from each, and these parts are merged.
"""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from ramet.api.messages import Ints
from ramet.api.ragged import expand_runs, run_starts

Count = TypeVar("Count", int, Ints)

ITEM_FIELDS = 6  # First query, queries, row, start, end, part.
MERGE_FIELDS = 3  # Query, first part, parts.
WHOLE = -1  # In place of a part: the item is its queries' only one.


@dataclass(frozen=True, slots=True)
class Tiling:
    """How a device likes its attention cut up."""

    tile_queries: int  # The most queries in an item.
    min_shared_length: int  # A shorter prefix costs more to merge than to read again.
    max_shared_queries: int  # Summed over a step's shared spans. This bounds the scratch.
    target_items: int  # Long ranges are cut until there are about this many items.
    piece_multiple: int  # Cuts fall on multiples of this many positions into a range.
    long_piece: int = 2**31  # Longer pieces than this are worth up to `max_cuts` cuts.

    @property
    def max_cuts(self) -> int:
        return 4 * self.target_items

    def piece_length(self, total: int) -> int:
        """Few items keep merging cheap; many make the device's last round of them short."""
        length = min(total // self.target_items, max(self.long_piece, total // self.max_cuts))
        return _round_up(length + 1, self.piece_multiple)

    @property
    def max_parts(self) -> int:
        return 2 * (self.max_shared_queries + self.max_cuts * self.tile_queries)

    def max_items(self, queries: int, segments: int) -> int:
        own = segments + queries // self.tile_queries
        return own + self.max_shared_queries + self.max_cuts


@dataclass(slots=True)
class Segments:
    """A step's queries, in order: `counts[i]` positions of row `rows[i]`, from `starts[i]`."""

    rows: Ints
    starts: Ints
    counts: Ints


@dataclass(slots=True)
class SharedSpans:
    """Segments `lows[i]` to `highs[i]` have the same slots from `starts[i]` to `ends[i]`.

    Spans nest, in depth-first order, and each begins where the one around it ends.
    """

    lows: Ints
    highs: Ints
    starts: Ints
    ends: Ints

    def reads_saved(self, tiling: Tiling) -> int:
        """In slots, if each segment has one query."""
        segments = self.highs - self.lows
        tiles = _ceil_div(segments, tiling.tile_queries)
        return int((segments - tiles) @ (self.ends - self.starts))


@dataclass(slots=True)
class WorkList:
    items: Ints  # [items, ITEM_FIELDS], longest first.
    first_parts: Ints  # [queries]: an item's result for query q is part first_parts[q] + part.
    merges: Ints  # [queries with several parts, MERGE_FIELDS]

    @property
    def slots_read(self) -> int:
        return int((self.items[:, 4] - self.items[:, 3]).sum())


def build_work_list(
    segments: Segments, spans: SharedSpans, tiling: Tiling, lookahead: int = 0
) -> WorkList:
    """The list stays right while no query moves more than `lookahead` positions on."""
    size = tiling.tile_queries
    bounds = np.concatenate([[0], segments.counts.cumsum()])
    span_lengths = spans.ends - spans.starts

    # Tiles of one segment against the positions that it shares with no other.
    segment, offset, count = _tiles(segments.counts, size)
    own_start = _sum_over_spans(spans, span_lengths, len(segments.rows))[segment]
    own_end = np.maximum(segments.starts[segment] + offset + count + lookahead, own_start)
    # Tiles of all the queries under a span against that span.
    span, span_offset, span_count = _tiles(bounds[spans.highs] - bounds[spans.lows], size)

    total = int((own_end - own_start).sum() + span_lengths[span].sum())
    longest = tiling.piece_length(total)
    own_pieces = np.maximum(_ceil_div(own_end - own_start, longest), 1)
    span_pieces = _ceil_div(span_lengths, longest)

    # A query's parts are numbered along its context: outer spans, inner spans, then its own.
    own_part = _sum_over_spans(spans, span_pieces, len(segments.rows))[segment]
    closed = np.bincount(spans.highs, span_pieces, len(bounds)).astype(np.int64).cumsum()
    span_part = run_starts(span_pieces) - closed[spans.lows]
    parts = own_part + own_pieces
    whole = parts == 1

    own_tiles = [
        bounds[segment] + offset, count, segments.rows[segment],
        own_start, own_end, np.where(whole, WHOLE, own_part),
    ]  # fmt: skip
    span_tiles = [
        bounds[spans.lows[span]] + span_offset, span_count, segments.rows[spans.lows[span]],
        spans.starts[span], spans.ends[span], span_part[span],
    ]  # fmt: skip
    items = _cut(
        np.concatenate([own_tiles, span_tiles], axis=1),
        np.concatenate([own_pieces, span_pieces[span]]),
        tiling.piece_multiple,
    )

    query_parts = np.where(whole, 0, parts).repeat(count)
    first_parts = run_starts(query_parts)
    merged = query_parts.nonzero()[0]
    return WorkList(
        items, first_parts, np.array([merged, first_parts[merged], query_parts[merged]]).T
    )


def _tiles(counts: Ints, size: int) -> tuple[Ints, Ints, Ints]:
    """Cut runs of queries into tiles. Returns each tile's run, offset and query count."""
    run, index = expand_runs(_ceil_div(counts, size))
    return run, index * size, np.minimum(counts[run] - index * size, size)


def _sum_over_spans(spans: SharedSpans, values: Ints, segments: int) -> Ints:
    """For each segment, the sum of the values of the spans that it is under."""
    opened = np.bincount(spans.lows, values, segments + 1)
    return (opened - np.bincount(spans.highs, values, segments + 1)).astype(np.int64).cumsum()


def _cut(tiles: Ints, pieces: Ints, multiple: int) -> Ints:
    """Cut each tile's range into even pieces. `tiles` is [ITEM_FIELDS, tiles]."""
    tile, index = expand_runs(pieces)
    items = tiles[:, tile]
    _, _, _, start, end, part = items
    length = _round_up(_ceil_div(end - start, pieces[tile]), multiple)
    start += index * length
    np.minimum(start, end, out=start)
    np.minimum(start + length, end, out=end)
    part += index
    return items.T[(start - end).argsort(kind="stable")]


def _ceil_div(value: Count, divisor: "int | Count") -> Count:
    return (value + (divisor - 1)) // divisor


def _round_up(value: Count, multiple: int) -> Count:
    return _ceil_div(value, multiple) * multiple
