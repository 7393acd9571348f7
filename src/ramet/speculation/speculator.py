"""Decides when drafting is worth the host's time, and turns drafts into horizons."""

import time
from dataclasses import dataclass

import numpy as np

from ramet.api.messages import Ints
from ramet.api.speculation import SpeculativeConfig
from ramet.scheduler.core import Scheduler
from ramet.scheduler.horizons import Draft, Horizons
from ramet.scheduler.sequence import Sequence
from ramet.speculation.drafter import Drafter
from ramet.speculation.suffix import SuffixDrafter

FRUITLESS_SHARE = 0.01  # Of the device's time, what `auto` may spend on drafts that it then drops.
PATIENCE = 4  # After a draft that was verified, this many fruitless tries follow without a rest.


@dataclass(frozen=True, slots=True)
class Proposal:
    drafts: dict[Sequence, Draft]
    horizons: Ints  # One for each draft.

    def verified(self) -> dict[Sequence, Ints]:
        each = zip(self.drafts.items(), self.horizons.tolist(), strict=True)
        return {sequence: draft.tokens[:count] for (sequence, draft), count in each if count}


class Speculator:
    """A drafter on the host needs the newest tokens, so a step with drafts cannot overlap."""

    def __init__(self, config: SpeculativeConfig, scheduler: Scheduler) -> None:
        self._most, self._scheduler = config.num_speculative_tokens, scheduler
        self._policy_is_auto = config.horizon == "auto"
        self._drafter: Drafter = SuffixDrafter(scheduler.rows)
        self._horizons = Horizons(config, scheduler.compute.model)
        self._rest_until, self._tries_left = 0.0, 0
        scheduler.on_release = self._drafter.release

    @property
    def always_drafts(self) -> bool:
        """Only `auto` may skip drafting."""
        return len(self._candidates(with_auto=False)) > 0

    def propose(self, pause: float) -> Proposal | None:
        """`pause` is the time that the device idles in a step that does not overlap."""
        started, rows, clock = (
            time.perf_counter(),
            self._scheduler.rows,
            self._scheduler.compute.clock,
        )
        with_auto = clock >= self._rest_until
        candidates = self._candidates(with_auto)
        if not len(candidates):
            return None
        # The last token that may be generated needs no draft, since nothing follows it.
        room = np.minimum(rows.max_length[candidates] - rows.length[candidates] - 1, self._most)
        drafts = {}
        for row, most in zip(candidates.tolist(), room.tolist(), strict=True):
            if most > 0 and (draft := self._drafter.propose(rows.sequences[row], most)):
                drafts[rows.sequences[row]] = draft
        proposal = None
        if drafts:
            horizons = self._horizons.choose(drafts, self._scheduler.decode_work(), pause)
            proposal = Proposal(drafts, self._scheduler.fit_drafts(horizons))
        if proposal and proposal.horizons.any():
            self._tries_left = PATIENCE
        elif self._tries_left:
            self._tries_left -= 1
        elif with_auto:
            self._rest_until = clock + (time.perf_counter() - started) / FRUITLESS_SHARE
        return proposal

    def learn(self, proposal: Proposal, accepted: dict[Sequence, int]) -> None:
        for (sequence, draft), count in zip(
            proposal.drafts.items(), proposal.horizons.tolist(), strict=True
        ):
            if sequence in accepted:
                self._horizons.record(sequence, draft, count, accepted[sequence])

    def _candidates(self, with_auto: bool) -> Ints:
        rows = self._scheduler.rows
        if with_auto or not self._policy_is_auto:
            return (rows.decoding & (rows.horizon != 0)).nonzero()[0]
        wanted = (rows.horizon > 0) | (rows.constrained & (rows.horizon < 0))
        return (rows.decoding & wanted).nonzero()[0]
