"""Keeps Python's garbage collections out of the way of the steps."""

import gc
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

# Python considers a full collection after 10 middle ones. At this many, some two million objects
# lie between two of them.
_MIDDLE_COLLECTIONS = 256
_OBJECTS_BETWEEN_COLLECTIONS = 50_000  # At Python's 700, every step's results would start one.


def settle_for_good() -> None:
    """For a process of Ramet's own, once it has loaded: no collection walks what is there now."""
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


@contextmanager
def fewer_full_collections() -> Iterator[None]:
    """Each walks all of torch's objects and all results so far, while the device stands idle.

    Young objects are collected as usual. Where blocks overlap, the first puts the setting back.
    """
    young, middle, usual = gc.get_threshold()
    if usual >= _MIDDLE_COLLECTIONS:
        yield
        return
    try:
        gc.set_threshold(young, middle, _MIDDLE_COLLECTIONS)
        yield
    finally:
        young, middle, now = gc.get_threshold()
        if now == _MIDDLE_COLLECTIONS:
            gc.set_threshold(young, middle, usual)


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
