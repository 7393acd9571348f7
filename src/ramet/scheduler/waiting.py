"""The sequences that have no row yet."""

import heapq

from ramet.scheduler.sequence import Sequence


class WaitingQueue:
    """Lowest rank first. No operation walks the backlog."""

    def __init__(self) -> None:
        self._heap: list[tuple[int, int]] = []
        self._by_rank: dict[tuple[int, int], Sequence] = {}

    def __len__(self) -> int:
        return len(self._by_rank)

    def add(self, sequence: Sequence) -> None:
        self._by_rank[sequence.rank] = sequence
        heapq.heappush(self._heap, sequence.rank)

    def remove(self, sequence: Sequence) -> None:
        del self._by_rank[sequence.rank]
        while self._heap and self._heap[0] not in self._by_rank:
            heapq.heappop(self._heap)

    def first(self) -> Sequence | None:
        return self._by_rank[self._heap[0]] if self._heap else None
