"""Keeps Python's garbage collections out of the way of the steps."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# Python starts a collection after 700 new objects. At this many, those that live for a step or two
# are gone before one starts, and some five million lie between two full collections.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def settle_for_good() -> None:
    """For a process of Ramet's own, once it has loaded: no collection walks what is there now."""
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


@contextmanager
def fewer_collections() -> Iterator[None]:
    """A full one walks all of torch's objects and all results so far, while the device is idle.

    Where blocks overlap, the first puts the setting back.
    """
    usual = gc.get_threshold()[0]
    if not 0 < usual < _OBJECTS_BETWEEN_COLLECTIONS:
        yield
        return
    try:
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        yield
    finally:
        if gc.get_threshold()[0] == _OBJECTS_BETWEEN_COLLECTIONS:
            gc.set_threshold(usual)
