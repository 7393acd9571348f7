"""What the engine asks of a drafter."""

from typing import Protocol

from ramet.scheduler.horizons import Draft
from ramet.scheduler.sequence import Sequence


class Drafter(Protocol):
    def propose(self, sequence: Sequence, most: int) -> Draft | None:
        """Up to `most` tokens to follow those that the host knows of a decoding sequence."""

    def release(self, sequence: Sequence) -> None:
        """A decoding sequence is about to leave its row."""
