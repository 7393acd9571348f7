"""Gives sequences their rows and slots, and takes them back."""

import numpy as np

from ramet.api.messages import Ints
from ramet.api.ragged import expand_runs, run_spans
from ramet.scheduler.plan import SlotWrites
from ramet.scheduler.prefix_tree import Node, PrefixTree, Run, as_ints, as_run
from ramet.scheduler.rows import Rows
from ramet.scheduler.sequence import Sequence

# An admission leaves each running sequence room for this many tokens, so that it is not undone by
# a preemption in the very next step.
DECODE_HEADROOM = 4


class Residents:
    """An admission is promised slots for its whole prompt, so half-done prompts cannot deadlock."""

    def __init__(self, rows: Rows, tree: PrefixTree) -> None:
        self._rows, self._tree = rows, tree
        self._promised = 0

    def cached_length(self, sequence: Sequence) -> int:
        tip, _ = self._hold_prefix(sequence)
        self._tree.release(tip)
        return tip.end

    def admit(self, sequence: Sequence, decodes: int) -> bool:
        """Give a row to a sequence if there is one, and room besides this step's `decodes`."""
        rows, tree = self._rows, self._tree
        if not rows.vacant:
            return False
        tip, path = self._hold_prefix(sequence)
        missing, running = sequence.prefill_end - tip.end, len(rows.sequences)
        spare = tree.available - self._promised - decodes - DECODE_HEADROOM * running
        if running and missing > spare:
            tree.release(tip)
            return False
        rows.occupy(sequence)
        sequence.tip, sequence.path = tip, path
        self._promised += missing
        return True

    def catch_up(self, sequence: Sequence) -> int:
        """Take what others have computed of a prompt meanwhile. Returns the cached length."""
        assert sequence.tip and sequence.path
        known = sequence.tip.end
        tip = sequence.tip = self._tree.follow(sequence.tip, sequence.path)
        self._promised -= tip.end - known
        return tip.end

    def extend(self, sequence: Sequence, end: int) -> None:
        """Put a prompt in the tree up to `end`, in new slots. It must have caught up."""
        assert sequence.tip and sequence.path
        if (start := sequence.tip.end) < end:
            slots = self._tree.allocate(end - start)
            sequence.tip = self._tree.grow(sequence.tip, sequence.path[start:end], slots)
            self._promised -= end - start

    def extend_decodes(self, decodes: Ints, drafts: Ints | None) -> SlotWrites:
        """Slots for each row's next position and, by row, for its `drafts` after that."""
        starts = self._rows.scheduled[decodes]
        counts, cells = np.ones_like(decodes), (decodes, starts)
        if drafts is not None:
            counts += drafts[decodes]
            owner, offset = expand_runs(counts)
            cells = decodes[owner], starts[owner] + offset
        slots = self._rows.slots[cells] = as_ints(self._tree.allocate(len(cells[0])))
        return SlotWrites(decodes, starts, counts, slots)

    def drop_rejected(self, decodes: Ints) -> None:
        """Take back the slots past each row's newest token. Nothing may be in flight."""
        kept = self._rows.length[decodes] - 1
        owner, offset = expand_runs(self._rows.scheduled[decodes] - kept)
        self._tree.deallocate(as_run(self._rows.slots[decodes[owner], kept[owner] + offset]))
        self._rows.scheduled[decodes] = kept

    def release(self, sequences: list[Sequence]) -> None:
        """The one way out of a row. Generated tokens enter the tree here."""
        rows, leaving = self._rows, np.array([sequence.row for sequence in sequences])
        first = np.array([sequence.prefill_end for sequence in sequences])
        decoded = (rows.scheduled[leaving] - first) * rows.decoding[leaving]
        owner, offset = expand_runs(decoded)
        cells = leaving[owner], first[owner] + offset
        is_known = cells[1] < rows.length[cells[0]]  # The values of the others never came.
        slots, counts = rows.slots[cells], np.minimum(rows.length[leaving] - first, decoded)
        self._tree.deallocate(as_run(slots[~is_known]))
        tokens, own = as_run(rows.tokens[cells][is_known]), as_run(slots[is_known])
        for sequence, span in zip(sequences, run_spans(counts), strict=True):
            tip, path = sequence.tip, sequence.path
            assert tip and path
            self._promised -= sequence.prefill_end - tip.end
            if output := tokens[span]:
                tip = self._keep_output(tip, path + output, own[span])
            self._tree.release(tip)
            sequence.tip, sequence.path, sequence.slots_sent = None, None, 0
        rows.vacate(leaving)

    def _keep_output(self, tip: Node, path: Run, slots: Run) -> Node:
        """Frees the slots of tokens that the tree has already."""
        tree, prompt_end = self._tree, tip.end
        if tip.children:
            tip = tree.follow(tip, path)
            tree.deallocate(slots[: tip.end - prompt_end])
            del slots[: tip.end - prompt_end]
        return tree.grow(tip, path[tip.end :], slots) if slots else tip

    def _hold_prefix(self, sequence: Sequence) -> tuple[Node, Run]:
        path = as_run(sequence.tokens)
        del path[sequence.prefill_end :]
        return self._tree.follow(self._tree.hold_root(sequence.request.cache_salt), path), path
