"""An engine's counters."""

from dataclasses import dataclass


@dataclass(slots=True)
class Stats:
    """Totals since the engine started, then its state now."""

    steps: int = 0
    prompt_tokens: int = 0
    generated_tokens: int = 0
    computed_tokens: int = 0
    """Positions that ran through the model: prompts, outputs and any that ran again."""
    cached_tokens: int = 0
    """Prompt tokens that did not run, because another request had computed them."""
    preemptions: int = 0
    draft_tokens: int = 0
    """Those that were verified: the sum of the horizons."""
    accepted_tokens: int = 0
    verified_positions: int = 0
    """One for each decode in each step, and its draft tokens."""
    prefill_seconds: float = 0.0
    """Device time. In a mixed step it is the step's time less that of its decodes alone."""
    decode_seconds: float = 0.0

    running_requests: int = 0
    waiting_requests: int = 0
    free_slots: int = 0
    cached_slots: int = 0
    """Slots that keep a prefix for later, and are given up when room is needed."""
    held_slots: int = 0
    """Slots that running requests use."""
