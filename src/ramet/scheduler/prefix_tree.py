"""The KV cache's slots, and the token-exact tree of prefixes that owns them."""

from collections import OrderedDict
from dataclasses import dataclass

import numpy as np

from ramet.api.messages import Ints


@dataclass(slots=True)
class Namespace:
    """One tree. Nothing new finds a retired tree, so its nodes go as soon as they are let go."""

    salt: str | None
    retired: bool = False


class Node:
    """Some tokens and their slots. A held node keeps its `end`, unless its only holder grows it."""

    __slots__ = ("children", "end", "holds", "namespace", "parent", "slots", "tokens")

    def __init__(
        self, namespace: Namespace, parent: "Node | None", tokens: Ints, slots: Ints
    ) -> None:
        self.namespace = namespace
        self.parent = parent
        self.tokens = tokens
        self.slots = slots
        self.end: int = len(tokens) + (parent.end if parent else 0)  # Tokens from the root.
        self.children: dict[int, Node] = {}
        self.holds = 0  # Sequences that end here, plus children that are held.
        if parent:
            parent.children[tokens.item(0)] = self

    def copy_path_slots(self, start: int, table: Ints, row: int) -> None:
        """Write the slots of positions `start` to `end`, where `start` is an ancestor's end."""
        node = self
        while node.parent and node.end > start:
            table[row, node.parent.end : node.end] = node.slots
            node = node.parent


class PrefixTree:
    """Every slot is free, cached (in a node that nobody holds) or held.

    A sequence holds one node, its tip, and through it the whole path. `follow` and `grow` move
    that hold and return the new tip.
    """

    def __init__(self, capacity: int, *, sharing: bool) -> None:
        self.capacity = capacity
        self.free = capacity
        self.cached = 0
        self._sharing = sharing
        # Freed slots go before untouched ones, so that a CPU touches few pages.
        self._free_stack = _all_slots(capacity)
        self._roots: dict[str | None, Node] = {}
        # Least recently held first. Children are let go before parents, so the first is a leaf.
        self._unheld: OrderedDict[Node, None] = OrderedDict()

    @property
    def available(self) -> int:
        return self.free + self.cached

    def allocate(self, count: int) -> Ints:
        """Take `count` of the available slots, evicting if need be. A view, until the next call."""
        if count > self.free:
            self._evict(count - self.free)
        top = self.capacity - self.free
        self.free -= count
        return self._free_stack[top : top + count]

    def deallocate(self, slots: Ints) -> None:
        self.free += len(slots)
        top = self.capacity - self.free
        self._free_stack[top : top + len(slots)] = slots

    def hold_root(self, salt: str | None) -> Node:
        root = self._roots.get(salt)
        if root is None:
            nothing = np.empty(0, np.int32)
            root = Node(Namespace(salt, retired=not self._sharing), None, nothing, nothing)
            if self._sharing:
                self._roots[salt] = root
        root.holds += 1
        return root

    def follow(self, tip: Node, tokens: Ints, end: int) -> Node:
        """Move down as far as the tree agrees with `tokens[:end]`, which start at the root."""
        while tip.end < end and (child := tip.children.get(tokens.item(tip.end))):
            agreed = _common_length(tokens[tip.end : min(child.end, end)], child.tokens)
            if agreed < len(child.tokens):
                child = self._split(tip, child, agreed)
            if child.holds:
                tip.holds -= 1
            else:
                del self._unheld[child]
                self.cached -= len(child.slots)
            child.holds += 1
            tip = child
        return tip

    def grow(self, tip: Node, tokens: Ints, slots: Ints, end: int) -> Node:
        """Add a branch up to `end` where `follow` stopped. Both arrays start at the root."""
        if tip.parent and tip.holds == 1 and not tip.children:  # Keeps chunked paths short.
            span = slice(tip.parent.end, end)
            tip.tokens, tip.slots, tip.end = tokens[span].copy(), slots[span].copy(), end
            return tip
        span = slice(tip.end, end)
        child = Node(tip.namespace, tip, tokens[span].copy(), slots[span].copy())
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
                del node.parent.children[node.tokens.item(0)]
            else:
                self._unheld[node] = None
                self.cached += len(node.slots)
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
        upper = Node(
            node.namespace, parent, node.tokens[:length].copy(), node.slots[:length].copy()
        )
        node.parent, node.tokens, node.slots = upper, node.tokens[length:], node.slots[length:]
        upper.children[node.tokens.item(0)] = node
        if node.holds:
            upper.holds = 1
        else:
            self._unheld[upper] = None
        return upper

    def _evict(self, count: int) -> None:
        while count > 0:
            leaf = next(iter(self._unheld))
            assert leaf.parent
            keep = len(leaf.slots) - count
            dropped = leaf.slots[keep:] if keep > 0 else leaf.slots
            self.deallocate(dropped)
            self.cached -= len(dropped)
            count -= len(dropped)
            if keep > 0:
                leaf.tokens, leaf.slots = leaf.tokens[:keep], leaf.slots[:keep]
                leaf.end -= len(dropped)
            else:
                del self._unheld[leaf], leaf.parent.children[leaf.tokens.item(0)]
                self._forget_if_unused(leaf.parent)

    def _forget_if_unused(self, node: Node) -> None:
        unused_root = node.parent is None and not node.holds and not node.children
        if unused_root and not node.namespace.retired:
            del self._roots[node.namespace.salt]


def _common_length(ahead: Ints, branch: Ints) -> int:
    """Their first tokens are equal, and `ahead` is no longer than `branch`."""
    if len(ahead) == 1 or ahead.item(1) != branch.item(1):  # Unrelated prompts, most often.
        return 1
    differs = ahead != branch[: len(ahead)]
    return int(differs.argmax()) or len(ahead)


def _all_slots(capacity: int) -> Ints:
    """Highest first: an offset that overflows then shows at once, not when the cache is full."""
    return np.arange(capacity - 1, -1, -1, dtype=np.int32)
