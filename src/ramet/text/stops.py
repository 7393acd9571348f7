"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopFinder:
    """The stop string that ends first wins, and of those that end together, the longest."""

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self.held = ""  # The text's end, for as long as it could become a stop string.
        self.found: str | None = None

    def add(self, piece: str, may_stop: bool = True) -> str:
        """The text that no stop string can claim any more."""
        window = self.held + piece
        matches = []
        for stop in self._stops if may_stop else ():
            start = window.find(stop, max(0, len(self.held) - len(stop) + 1))
            if start >= 0:
                matches.append((start + len(stop), start, stop))
        if matches:
            end, start, self.found = min(matches)
            return window[: end if self._include_stop else start]
        certain = min(partial_match_start(window, stop) for stop in self._stops)
        self.held = window[certain:]
        return window[:certain]


def partial_match_start(window: str, stop: str) -> int:
    """Where the end of `window` could become `stop`, or else its length."""
    start = window.find(stop[0], max(0, len(window) - len(stop) + 1))
    while start >= 0 and not stop.startswith(window[start:]):
        start = window.find(stop[0], start + 1)
    return start if start >= 0 else len(window)
