"""Chooses an engine for each prompt: one for all its samples, and otherwise the least loaded."""

import threading
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any


class Router:
    """Counts the work of every call in flight, from any thread."""

    def __init__(self, engines: int) -> None:
        self._lock = threading.Lock()
        self._loads = [0] * engines
        self._homes: dict[Hashable, int] = {}
        self._calls: Counter[Hashable] = Counter()  # In flight, for each prompt.

    def __reduce__(self) -> tuple[Any, ...]:
        return Router, (len(self._loads),)

    @contextmanager
    def route(
        self, prompts: Sequence[Hashable], costs: Sequence[int]
    ) -> Iterator[dict[int, list[int]]]:
        """The positions that each engine gets. They count as its load until the block ends."""
        if len(self._loads) == 1 and prompts:
            yield {0: list(range(len(prompts)))}
            return
        totals: Counter[Hashable] = Counter()
        for prompt, cost in zip(prompts, costs, strict=True):
            totals[prompt] += cost
        shares: dict[int, list[int]] = {}
        with self._lock:
            # Those with a home come first, and then the largest, which leaves the loads most even.
            for prompt in sorted(totals, key=lambda p: (p not in self._homes, -totals[p])):
                home = self._homes.setdefault(prompt, self._loads.index(min(self._loads)))
                self._loads[home] += totals[prompt]
                self._calls[prompt] += 1
            for position, prompt in enumerate(prompts):
                shares.setdefault(self._homes[prompt], []).append(position)
        try:
            yield shares
        finally:
            with self._lock:
                for prompt, total in totals.items():
                    self._loads[self._homes[prompt]] -= total
                    self._calls[prompt] -= 1
                    if not self._calls[prompt]:
                        del self._calls[prompt], self._homes[prompt]
