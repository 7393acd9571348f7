"""Finds the prefixes that a step's segments can read together."""

from collections import defaultdict
from itertools import accumulate

import numpy as np

from ramet.kernels.work_list import SharedSpans, Tiling
from ramet.scheduler.prefix_tree import Node


def group_by_prefix(
    tips: list[Node], query_counts: list[int], tiling: Tiling
) -> tuple[list[int], SharedSpans]:
    """Order segments so that those under one prefix are neighbours, and list those prefixes.

    A segment gains nothing from company, and goes last, if it fills a tile by itself or if what it
    may share is too short.
    """
    members: dict[Node, list[int]] = defaultdict(list)
    alone: list[int] = []
    for index, (tip, count) in enumerate(zip(tips, query_counts, strict=True)):
        shared = tip.parent if tip.holds == 1 and tip.parent else tip
        gains = shared.end >= tiling.min_shared_length and 2 * count <= tiling.tile_queries
        (members[tip] if gains else alone).append(index)

    children = _link_forks(list(members))
    order: list[int] = []
    first: dict[Node, int] = {}  # In depth-first order.
    pending = list(children[None])
    while pending:
        node = pending.pop()
        first[node] = len(order)
        order += members[node]
        pending += children[node]

    under: dict[Node, int] = {}
    for node in reversed(first):
        under[node] = len(members[node]) + sum(under[child] for child in children[node])

    queries_before = [0, *accumulate(query_counts[index] for index in order)]
    budget = tiling.max_shared_queries
    covered = dict.fromkeys(children[None], 0)  # How much of a node's path spans above have taken.
    spans = []
    for node, low in first.items():
        start = end = covered[node]
        branches = len(members[node]) + len(children[node]) > 1
        if branches and node.end - start >= tiling.min_shared_length:
            high = low + under[node]
            queries = queries_before[high] - queries_before[low]
            if queries <= budget:
                budget -= queries
                end = node.end
                spans.append((low, high, start, end))
        for child in children[node]:
            covered[child] = end
    return order + alone, SharedSpans(*np.array(spans, np.int64).reshape(-1, 4).T)


def _link_forks(tips: list[Node]) -> dict[Node | None, list[Node]]:
    """The tree of `tips` and of the forks above them, whose tops are the children of None."""
    children: dict[Node | None, list[Node]] = defaultdict(list)
    linked = set()
    for tip in tips:
        node: Node | None = tip
        while node and node not in linked:
            linked.add(node)
            above = node.parent
            while above and above.holds == 1:  # A long chat leaves such a node for each turn.
                above = above.parent
            children[above].append(node)
            node = above
    return children
