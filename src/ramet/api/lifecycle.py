"""Pausing, sleeping and weight versions."""

from dataclasses import dataclass
from typing import Literal

PauseMode = Literal["keep", "abort", "wait"]
MemoryTag = Literal["weights", "kv_cache"]


@dataclass(frozen=True, slots=True)
class Lifecycle:
    paused: bool
    draining: bool
    """`pause("wait")` is waiting for requests that came before it."""
    asleep: tuple[MemoryTag, ...]
    updating: bool
    weights_are_whole: bool
    weight_version: str
    """At the start "0"; then the last update's name, or else the number of updates."""

    @property
    def hold_reason(self) -> str | None:
        """Why a new request would wait, and not run."""
        if self.asleep:
            return f"the engine is asleep ({', '.join(self.asleep)}); call wake_up()"
        if self.updating:
            return "a weight update has begun and not finished"
        return "the engine is paused; call resume()" if self.paused else None
