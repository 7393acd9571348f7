"""Each way to order documents, as steps that ask for verdicts. Nothing here knows of a model.

A step yields groups of documents, by index, and is sent one verdict for each group. Whoever runs
the steps can therefore fill its batches from many queries at once.
"""

from collections.abc import Callable, Generator, Sequence
from itertools import combinations, islice
from typing import Any

import numpy as np

from ramet.rerank.labels import Doubles, sigmoid
from ramet.rerank.results import Hit

Group = tuple[int, ...]
type Steps[Outcome] = Generator[list[Group], list[Any], Outcome]
Arrange = Callable[[Group], Steps[Group]]
"""Steps that return a group best first."""
Sort = Callable[[int, int], Steps[list[Hit]]]
"""Takes the number of documents and of places to settle. Its steps return every document."""


def by_score(to_relevance: Callable[[Doubles], Doubles], count: int, _: int) -> Steps[list[Hit]]:
    """A verdict is one document's score."""
    scores = np.array((yield [(index,) for index in range(count)]), np.float64)
    return _by_falling(scores, to_relevance(scores))


def by_all_pairs(count: int, _: int) -> Steps[list[Hit]]:
    """A document's score is its mean chance of beating another."""
    if count < 2:
        return _by_place(range(count))
    pairs = list(combinations(range(count), 2))
    margins = yield from _margins(pairs)
    firsts, seconds = np.array(pairs).T
    wins = np.bincount(firsts, sigmoid(margins), count)
    wins += np.bincount(seconds, sigmoid(-margins), count)
    chances = wins / (count - 1)
    return _by_falling(chances, chances)


def by_heap(arrange: Arrange, children: int, count: int, top_k: int) -> Steps[list[Hit]]:
    """Only the first of each arranged group is relied on."""
    heap = list(range(count))

    def children_of(node: int) -> range:
        return range(node * children + 1, min((node + 1) * children + 1, len(heap)))

    def sink(node: int) -> Steps[None]:
        while below := children_of(node):
            group = tuple(heap[place] for place in (node, *below))
            winner = group.index((yield from arrange(group))[0])
            if winner == 0:
                return
            child = below[winner - 1]
            heap[node], heap[child], node = heap[child], heap[node], child

    levels = [[0]]
    while level := [child for node in levels[-1] for child in children_of(node)]:
        levels.append(level)
    for level in reversed(levels):  # The subtrees of one level share nothing.
        yield from _together([sink(node) for node in level])

    best: list[int] = []
    while heap and len(best) < top_k:
        heap[0], heap[-1] = heap[-1], heap[0]
        best.append(heap.pop())
        if len(best) < top_k:
            yield from sink(0)
    return _by_place(best + sorted(heap))


def by_windows(arrange: Arrange, size: int, step: int, count: int, top_k: int) -> Steps[list[Hit]]:
    """A pass from the bottom up settles as many places as its windows overlap."""
    order, settled = list(range(count)), 0
    while settled < min(top_k, count - 1):
        starts = [*range(count - size, settled, -step), settled]
        for start in starts:
            window = slice(start, start + size)
            order[window] = yield from arrange(tuple(order[window]))
        settled = count if len(starts) == 1 else settled + size - step
    return _by_place(order)


def arrange_at_once(group: Group) -> Steps[Group]:
    """A verdict is the places in the group, best first."""
    (places,) = yield [group]
    return tuple(group[place] for place in places)


def arrange_by_duels(group: Group) -> Steps[Group]:
    """Finds the best by comparing two at a time. A draw goes to the earlier one."""
    best = group[-1]
    for rival in reversed(group[:-1]):
        (margin,) = yield from _margins([(rival, best)])
        best = rival if margin >= 0 else best
    return (best, *(index for index in group if index != best))


def _margins(pairs: Sequence[Group]) -> Steps[Doubles]:
    """A verdict is the log-odds that the first is better. Asking both ways cancels position."""
    verdicts = np.array((yield [asked for pair in pairs for asked in (pair, pair[::-1])]))
    return (verdicts[0::2] - verdicts[1::2]) / 2


def _together(several: list[Steps[None]]) -> Steps[None]:
    asking = [(steps, groups) for steps in several if (groups := next(steps, None))]
    while asking:
        verdicts = iter((yield [group for _, groups in asking for group in groups]))
        answered, asking = asking, []
        for steps, groups in answered:
            try:
                asking.append((steps, steps.send(list(islice(verdicts, len(groups))))))
            except StopIteration:
                continue


def _by_falling(scores: Doubles, relevances: Doubles) -> list[Hit]:
    order = np.argsort(-scores, kind="stable")
    return list(map(Hit, order.tolist(), scores[order].tolist(), relevances[order].tolist()))


def _by_place(order: Sequence[int]) -> list[Hit]:
    count = len(order)
    return [
        Hit(index, float(count - place), (count - place) / count)
        for place, index in enumerate(order)
    ]
