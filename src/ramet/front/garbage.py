"""Keeps Python's garbage collections out of the way of the steps."""

import atexit
import gc
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

# Python walks older objects after 10 collections of young ones, and all of them only once that has
# found many. At this many, some two million objects lie between two such walks.
_YOUNG_COLLECTIONS = 2560
_OBJECTS_BETWEEN_COLLECTIONS = 50_000  # At Python's 700, every step's results would start one.


def hold_until_settled() -> None:
    """For a process of Ramet's own, while it loads: collections only slow the imports."""
    gc.disable()


def settle_for_good() -> None:
    """For a process of Ramet's own, once it has loaded: no collection walks what is there now."""
    gc.freeze()
    atexit.register(gc.unfreeze)  # Or Triton would print its frozen objects as leaks.
    gc.enable()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


@contextmanager
def fewer_full_collections() -> Iterator[None]:
    """Each walks all of torch's objects and all results so far, while the device stands idle.

    Young objects are collected as usual. Where blocks overlap, the first puts the setting back.
    """
    young, usual, _ = gc.get_threshold()
    if usual >= _YOUNG_COLLECTIONS:
        yield
        return
    try:
        gc.set_threshold(young, _YOUNG_COLLECTIONS)
        yield
    finally:
        young, now, _ = gc.get_threshold()
        if now == _YOUNG_COLLECTIONS:
            gc.set_threshold(young, usual)


class FewerFullCollections:
    """One `fewer_full_collections` block, for as long as any thread or task is within."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # A task that is garbage collected may leave under it.
        self._within = 0
        self._block = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            self._within += 1
            if self._within == 1:
                self._block.enter_context(fewer_full_collections())

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._within -= 1
            if not self._within:
                self._block.close()
