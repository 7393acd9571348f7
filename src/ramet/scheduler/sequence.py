"""A request, from its arrival to its end, across preemptions."""

from dataclasses import dataclass
from typing import Any

from ramet.api.messages import EngineRequest, Ints
from ramet.scheduler.prefix_tree import Node, Run


@dataclass(slots=True, eq=False)
class Sequence:
    request: EngineRequest
    rank: tuple[int, int]  # Priority, then arrival. The lowest runs first and is preempted last.
    tokens: Ints  # What an admission prefills: the prompt, and outputs from before a preemption.
    prefill_end: int  # How many of them must run.
    next_score: int  # The first prompt token whose score is owed; the prompt's length if none.
    arrived_at: float  # On the device's clock.
    constraint: Any  # The engine's record of a structured output's progress.
    remaining: int  # Tokens left to prefill, as far as is known.

    reached: int = 0  # How far any admission has got through the prompt.
    cached_tokens: int = 0
    row: int = -1
    tip: Node | None = None
    path: Run | None = None  # The tokens that must run, while it has a row.
    slots_sent: int = 0  # How much of its row's slot table the device has.

    # What the policies order prefills by.
    ticket: int = 0  # Of its stay in the queue; 0 outside it.
    turn: int = 0
    due: int = 0

    @property
    def missing_slots(self) -> int:
        """For the rest of an admitted prompt."""
        assert self.tip
        return self.prefill_end - self.tip.end

    @property
    def first_read(self) -> int:
        """The first position whose logits are needed. It and all later ones must run."""
        owes_scores = self.next_score < len(self.request.prompt)
        return (self.next_score if owes_scores else len(self.tokens)) - 1


def new_sequence(request: EngineRequest, number: int, clock: float, constraint: Any) -> Sequence:
    prompt, length = request.prompt, request.prefill_length
    rank, first_score = (request.priority, number), request.score_from or len(prompt)
    return Sequence(request, rank, prompt, length, first_score, clock, constraint, length)
