"""Gives sequences their rows and slots, and takes them back."""

import numpy as np

from ramet.api.messages import Ints
from ramet.api.ragged import expand_runs
from ramet.scheduler.plan import SlotWrites
from ramet.scheduler.prefix_tree import Node, PrefixTree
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
        tip = self._hold_prefix(sequence)
        self._tree.release(tip)
        return tip.end

    def admit(self, sequence: Sequence, decodes: int) -> bool:
        """Give a row to a sequence if there is one, and room besides this step's `decodes`."""
        if self._rows.full:
            return False
        tip, running = self._hold_prefix(sequence), len(self._rows.sequences)
        spare = self._tree.available - self._promised - decodes - DECODE_HEADROOM * running
        missing = sequence.prefill_end - tip.end
        if running and missing > spare:
            self._tree.release(tip)
            return False
        self._rows.occupy(sequence)
        tip.copy_path_slots(0, self._rows.slots, sequence.row)
        sequence.tip = tip
        self._promised += missing
        return True

    def catch_up(self, sequence: Sequence) -> int:
        """Take what others have computed of a prompt meanwhile. Returns the cached length."""
        assert sequence.tip
        known = sequence.tip.end
        tip = sequence.tip = self._tree.follow(sequence.tip, sequence.tokens, sequence.prefill_end)
        if tip.end > known:
            tip.copy_path_slots(known, self._rows.slots, sequence.row)
            self._promised -= tip.end - known
        return tip.end

    def extend(self, sequence: Sequence, end: int) -> None:
        """Put a prompt in the tree up to `end`, in new slots. It must have caught up."""
        assert sequence.tip
        if (start := sequence.tip.end) < end:
            slots = self._rows.slots[sequence.row]
            slots[start:end] = self._tree.allocate(end - start)
            sequence.tip = self._tree.grow(sequence.tip, sequence.tokens, slots, end)
            self._promised -= end - start

    def extend_decodes(self, decodes: Ints, drafts: Ints | None) -> SlotWrites:
        """Slots for each row's next position and, by row, for its `drafts` after that."""
        starts = self._rows.scheduled[decodes]
        counts, cells = np.ones_like(decodes), (decodes, starts)
        if drafts is not None:
            counts += drafts[decodes]
            owner, offset = expand_runs(counts)
            cells = decodes[owner], starts[owner] + offset
        slots = self._rows.slots[cells] = self._tree.allocate(len(cells[0])).copy()
        return SlotWrites(decodes, starts, counts, slots)

    def drop_rejected(self, decodes: Ints) -> None:
        """Take back the slots past each row's newest token. Nothing may be in flight."""
        kept = self._rows.length[decodes] - 1
        owner, offset = expand_runs(self._rows.scheduled[decodes] - kept)
        self._tree.deallocate(self._rows.slots[decodes[owner], kept[owner] + offset])
        self._rows.scheduled[decodes] = kept

    def release(self, sequences: list[Sequence]) -> None:
        """The one way out of a row. Generated tokens enter the tree here."""
        rows, leaving = self._rows, np.array([sequence.row for sequence in sequences])
        decoded = (rows.scheduled[leaving] * rows.decoding[leaving]).tolist()
        known = np.minimum(rows.length[leaving], decoded).tolist()
        for sequence, known_end, decoded_end in zip(sequences, known, decoded, strict=True):
            tip = sequence.tip
            assert tip
            self._promised -= sequence.prefill_end - tip.end
            if decoded_end:
                tip = self._keep_output(tip, sequence.row, known_end, decoded_end)
            self._tree.release(tip)
            sequence.tip, sequence.slots_sent = None, 0
        rows.vacate(leaving)

    def _keep_output(self, tip: Node, row: int, known_end: int, decoded_end: int) -> Node:
        """Frees the slots of tokens that the tree has already, or whose values never came."""
        tree, tokens, slots = self._tree, self._rows.tokens[row], self._rows.slots[row]
        prompt_end = tip.end
        tip = tree.follow(tip, tokens, known_end)
        if prompt_end < tip.end:
            tree.deallocate(slots[prompt_end : tip.end])
            tip.copy_path_slots(prompt_end, self._rows.slots, row)
        if known_end < decoded_end:
            tree.deallocate(slots[known_end:decoded_end])
        if tip.end < known_end:
            tip = tree.grow(tip, tokens, slots, known_end)
        return tip

    def _hold_prefix(self, sequence: Sequence) -> Node:
        root = self._tree.hold_root(sequence.request.cache_salt)
        return self._tree.follow(root, sequence.tokens, sequence.prefill_end)
