"""Whether two runs, or two ranks, made the same decisions."""

from itertools import zip_longest
from pathlib import Path

from ramet.api.errors import InvalidInputError
from ramet.trace.events import read_events


def first_difference(first: Path, second: Path) -> str | None:
    """Where and how the logs first differ. Times and rank fields do not count."""
    ours = None
    for ours, theirs in zip_longest(read_events(first), read_events(second)):
        if ours is None or theirs is None:
            ended, other = (first, second) if ours is None else (second, first)
            line, event = ours or theirs
            return f"{ended} has ended where {other}:{line} goes on, at epoch {event.epoch}"
        left, right = ours[1].decisions(), theirs[1].decisions()
        if left != right:
            names = ["event"] if left["event"] != right["event"] else left | right
            causes = "; ".join(
                f"{name} is {left.get(name, 'absent')} and {right.get(name, 'absent')}"
                for name in names
                if name not in left or name not in right or left[name] != right[name]
            )
            return f"{first}:{ours[0]} and {second}:{theirs[0]}, at epoch {ours[1].epoch}: {causes}"
    if ours is None:  # Agreement on nothing would hide that neither run was logged.
        raise InvalidInputError(f"there are no events in {first}, {second}")
    return None
