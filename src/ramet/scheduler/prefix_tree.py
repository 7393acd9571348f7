"""The KV cache's slots, and the token-exact tree of prefixes that owns them."""

from array import array
from collections import OrderedDict
from dataclasses import dataclass

import numpy as np

from ramet.api.messages import Ints

type Run = array[int]  # Of int32. A short one is sliced several times as fast as NumPy's are.


def as_run(values: Ints) -> Run:
    return array("i", np.asarray(values, np.int32).tobytes())


def as_ints(run: Run) -> Ints:
    """The run cannot grow while this view of it lives."""
    return np.frombuffer(run, np.int32)


@dataclass(slots=True)
class Namespace:
    """One tree. Nothing new finds a retired tree, so its nodes go as soon as they are let go."""

    salt: str | None
    retired: bool = False


class Node:
    """Some tokens and their slots. A held node keeps its `end`, unless its only holder grows it."""

    __slots__ = ("children", "end", "holds", "namespace", "parent", "slots", "tokens")

    def __init__(
        self, namespace: Namespace, parent: "Node | None", tokens: Run, slots: Run
    ) -> None:
        self.namespace = namespace
        self.parent = parent
        self.tokens = tokens
        self.slots = slots
        self.end: int = len(tokens) + (parent.end if parent else 0)  # Tokens from the root.
        self.children: dict[int, Node] = {}
        self.holds = 0  # Sequences that end here, plus children that are held.
        if parent:
            parent.children[tokens[0]] = self

    def slots_from(self, start: int) -> Run:
        """Those of the path's positions from `start`, which is before its end."""
        node, pieces = self, []
        while node.parent and node.end > start:
            pieces.append(node.slots[start - node.end :])
            node = node.parent
        slots = pieces.pop()
        while pieces:
            slots += pieces.pop()
        return slots


class PrefixTree:
    """Every slot is free, cached (in a node that nobody holds) or held.

    A sequence holds one node, its tip, and through it the whole path. `follow` and `grow` move
    that hold and return the new tip.
    """

    def __init__(self, capacity: int, *, sharing: bool) -> None:
        self.capacity = capacity
        self.free = capacity
        self.available = capacity  # Free or cached.
        self._least_evicted = capacity // 1024  # Evicting for each short prompt would be slow.
        self._sharing = sharing
        # Freed slots go before untouched ones, so that a CPU touches few pages.
        self._free_stack = _all_slots(capacity)
        self._roots: dict[str | None, Node] = {}
        # Least recently held first. Children are let go before parents, so the first is a leaf.
        self._unheld: OrderedDict[Node, None] = OrderedDict()

    @property
    def cached(self) -> int:
        return self.available - self.free

    def allocate(self, count: int) -> Run:
        """Take `count` of the available slots, evicting if need be."""
        if count > self.free:
            self._evict(max(count - self.free, min(self._least_evicted, self.cached)))
        top = self.capacity - self.free
        self.free -= count
        self.available -= count
        return self._free_stack[top : top + count]

    def deallocate(self, slots: Run) -> None:
        end = self.capacity - self.free
        self.free += len(slots)
        self.available += len(slots)
        self._free_stack[self.capacity - self.free : end] = slots

    def hold_root(self, salt: str | None) -> Node:
        root = self._roots.get(salt)
        if root is None:
            nothing = array("i")
            root = Node(Namespace(salt, retired=not self._sharing), None, nothing, nothing)
            if self._sharing:
                self._roots[salt] = root
        root.holds += 1
        return root

    def follow(self, tip: Node, tokens: Run) -> Node:
        """Move down as far as the tree agrees with `tokens`, which start at the root."""
        while tip.end < len(tokens) and (child := tip.children.get(tokens[tip.end])):
            if (ahead := tokens[tip.end : child.end]) != child.tokens:
                child = self._split(tip, child, _common_length(ahead, child.tokens))
            if child.holds:
                tip.holds -= 1
            else:
                del self._unheld[child]
                self.available -= len(child.slots)
            child.holds += 1
            tip = child
        return tip

    def grow(self, tip: Node, tokens: Run, slots: Run) -> Node:
        """Add a branch where `follow` stopped. The tree takes both runs over."""
        if tip.holds == 1 and tip.parent and not tip.children:  # Keeps chunked paths short.
            tip.tokens += tokens
            tip.slots += slots
            tip.end += len(slots)
            return tip
        child = Node(tip.namespace, tip, tokens, slots)
        child.holds = 1
        return child

    def release(self, tip: Node) -> None:
        node: Node | None = tip
        while node:
            node.holds -= 1
            if node.holds:
                return
            if node.parent is None:
                self._forget_if_unused(node)
            elif node.namespace.retired:
                self.deallocate(node.slots)
                del node.parent.children[node.tokens[0]]
            else:
                self._unheld[node] = None
                self.available += len(node.slots)
            node = node.parent

    def reset(self) -> None:
        """Keep everything computed so far from later sequences. Running ones keep their paths."""
        self._evict(self.cached)
        for root in self._roots.values():
            root.namespace.retired = True
        self._roots.clear()
        if self.free == self.capacity:
            self._free_stack = _all_slots(self.capacity)

    def _split(self, parent: Node, node: Node, length: int) -> Node:
        """Give the first `length` tokens to a new parent, which is returned."""
        upper = Node(node.namespace, parent, node.tokens[:length], node.slots[:length])
        node.parent, node.tokens, node.slots = upper, node.tokens[length:], node.slots[length:]
        upper.children[node.tokens[0]] = node
        if node.holds:
            upper.holds = 1
        else:
            self._unheld[upper] = None
        return upper

    def _evict(self, count: int) -> None:
        self.available -= count
        dropped = array("i")
        while count:
            leaf = next(iter(self._unheld))
            parent = leaf.parent
            assert parent
            if count < len(leaf.slots):
                dropped += leaf.slots[-count:]
                del leaf.tokens[-count:], leaf.slots[-count:]
                leaf.end -= count
                break
            dropped += leaf.slots
            count -= len(leaf.slots)
            del self._unheld[leaf], parent.children[leaf.tokens[0]]
            if not parent.children:
                self._forget_if_unused(parent)
        self.deallocate(dropped)

    def _forget_if_unused(self, node: Node) -> None:
        unused_root = node.parent is None and not node.holds and not node.children
        if unused_root and not node.namespace.retired:
            del self._roots[node.namespace.salt]


def _common_length(ahead: Run, branch: Run) -> int:
    """Their first tokens are equal, and `ahead` is no longer than `branch`."""
    if len(ahead) == 1 or ahead[1] != branch[1]:  # Unrelated prompts, most often.
        return 1
    differs = as_ints(ahead) != as_ints(branch)[: len(ahead)]
    return int(differs.argmax()) or len(ahead)


def _all_slots(capacity: int) -> Run:
    """Highest first: an offset that overflows then shows at once, not when the cache is full."""
    return as_run(np.arange(capacity - 1, -1, -1, dtype=np.int32))
