"""The list of work that attention runs, built on the host without torch.

An item is some neighbouring queries against one range of positions in one row's slot table. A
query that is in several items gets a partial result from each, and these parts are merged.
"""

from dataclasses import dataclass

import numpy as np

from ramet.api.messages import Ints
from ramet.api.ragged import expand_runs, run_starts

ITEM_FIELDS = 6  # First query, queries, row, start, end, first part.
MERGE_FIELDS = 3  # Query, and where its parts begin and end in `WorkList.parts`.
SIZE_FIELDS = 3  # Wide items, all items, merges.
WHOLE = -1  # In place of a first part: the item is its queries' only one.


@dataclass(frozen=True, slots=True)
class Cuts:
    """Few items keep merging cheap; many make the device's last round of them short."""

    usual: int  # Long ranges are cut until there are about this many items.
    most: int  # Or this many, while the pieces are longer than `long_piece`.
    long_piece: int

    def piece_length(self, total: int) -> int:
        return min(total // self.usual, max(self.long_piece, total // self.most)) + 1


@dataclass(frozen=True, slots=True)
class Tiling:
    """How a device likes its attention cut up. A kernel of their own runs the narrow items."""

    tile_queries: int  # The most queries in an item.
    min_shared_length: int  # A shorter prefix costs more to merge than to read again.
    max_shared_queries: int  # Summed over a step's shared spans. This bounds the scratch.
    piece_multiple: int = 1  # Cuts fall on multiples of this many positions into a range.
    cuts: Cuts = Cuts(1, 1, 0)
    narrow_queries: int = 0  # A segment or a span with no more queries has narrow items.
    narrow_cuts: Cuts = Cuts(1, 1, 0)

    @property
    def max_parts(self) -> int:
        cut = max(self.cuts.most * self.tile_queries, self.narrow_cuts.most * self.narrow_queries)
        return 2 * (self.max_shared_queries + cut)

    def max_items(self, queries: int, segments: int) -> int:
        own = segments + queries // self.tile_queries
        return own + self.max_shared_queries + max(self.cuts.most, self.narrow_cuts.most)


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
    items: Ints  # [items, ITEM_FIELDS]: the wide, then the narrow, each longest first.
    wide_items: int
    parts: Ints  # Sorted by query. An item has a part for each of its queries, from its first on.
    merges: Ints  # [queries with several parts, MERGE_FIELDS]

    @property
    def sizes(self) -> Ints:
        return np.array([self.wide_items, len(self.items), len(self.merges)])

    @property
    def slots_read(self) -> int:
        return int((self.items[:, 4] - self.items[:, 3]).sum())


def build_work_list(
    segments: Segments, spans: SharedSpans, tiling: Tiling, lookahead: int = 0
) -> WorkList:
    """The list stays right while no query moves more than `lookahead` positions on."""
    bounds = np.concatenate([[0], segments.counts.cumsum()])
    span_lengths = spans.ends - spans.starts

    # Tiles of one segment against the positions that it shares with no other.
    segment, offset, count = _tiles(segments.counts, tiling.tile_queries)
    own_start = _sum_over_spans(spans, span_lengths, len(segments.rows))[segment]
    own_end = np.maximum(segments.starts[segment] + offset + count + lookahead, own_start)
    # Tiles of all the queries under a span against that span.
    span_queries = bounds[spans.highs] - bounds[spans.lows]
    span, span_offset, span_count = _tiles(span_queries, tiling.tile_queries)

    total = int((own_end - own_start).sum() + span_lengths[span].sum())
    wide, narrow = (
        _round_up(cuts.piece_length(total), tiling.piece_multiple)
        for cuts in (tiling.cuts, tiling.narrow_cuts)
    )
    own_is_wide = segments.counts[segment] > tiling.narrow_queries
    span_is_wide = span_queries > tiling.narrow_queries
    own_pieces = np.maximum(_ceil_div(own_end - own_start, np.where(own_is_wide, wide, narrow)), 1)
    span_pieces = _ceil_div(span_lengths, np.where(span_is_wide, wide, narrow))

    own_tiles = [bounds[segment] + offset, count, segments.rows[segment], own_start, own_end]
    span_tiles = [
        bounds[spans.lows[span]] + span_offset, span_count, segments.rows[spans.lows[span]],
        spans.starts[span], spans.ends[span],
    ]  # fmt: skip
    pieces = np.concatenate([own_pieces, span_pieces[span]])
    items = _cut(np.concatenate([own_tiles, span_tiles], axis=1), pieces, tiling.piece_multiple)
    is_wide = np.concatenate([own_is_wide, span_is_wide[span]]).repeat(pieces)
    is_whole = np.zeros(len(pieces), bool)
    is_whole[: len(segment)] = (own_pieces == 1) & (own_start == 0)

    first, count, _, start, end = items
    part_counts = np.where(is_whole.repeat(pieces), 0, count)
    items = np.vstack([items, np.where(part_counts, run_starts(part_counts), WHOLE)]).T
    item, offset = expand_runs(part_counts)
    part_queries = first[item] + offset
    query_parts = np.bincount(part_queries)
    merged = query_parts.nonzero()[0]
    ends = query_parts[merged].cumsum()
    return WorkList(
        items[(start - end - is_wide * 2**32).argsort(kind="stable")],
        int(is_wide.sum()),
        part_queries.argsort(kind="stable"),
        np.array([merged, ends - query_parts[merged], ends]).T,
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
    """Cut each tile's range into even pieces. A column has all fields but the part."""
    tile, index = expand_runs(pieces)
    items = tiles[:, tile]
    _, _, _, start, end = items
    length = _round_up(_ceil_div(end - start, pieces[tile]), multiple)
    start += index * length
    np.minimum(start, end, out=start)
    np.minimum(start + length, end, out=end)
    return items


def _ceil_div[Count: (int, Ints)](value: Count, divisor: int | Count) -> Count:
    return (value + (divisor - 1)) // divisor


def _round_up[Count: (int, Ints)](value: Count, multiple: int) -> Count:
    return _ceil_div(value, multiple) * multiple
