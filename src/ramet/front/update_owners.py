"""Tells apart the callers of updates in parts, so that none adds to another's update."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ramet.api.errors import EngineError


class UpdateOwners:
    """A caller is a name, or else the thread or task that began, with the tasks that it starts.

    The latest to begin takes over, since the one before may have died. A caller that began nothing
    may help with any update, as a pool's threads and a trainer's second client do.
    """

    def __init__(self) -> None:
        self._caller: ContextVar[object] = ContextVar("update_caller", default=None)
        self._owner: object = None
        self._unfinished: set[object] = set()  # Callers that may think that theirs is under way.
        self._told: set[object] = set()  # They know better, so may help with the next to begin.

    def name_caller(self, name: str | None) -> None:
        """For the rest of this task, which serves one call from another process."""
        self._caller.set(name)

    @contextmanager
    def call(self, *, first: bool = False, last: bool = False) -> Iterator[None]:
        """Around each call of an update, one at a time. Only the `first` is open to everyone."""
        if not first and self._caller_is_ousted:
            self._told.add(self._caller.get())
            raise EngineError("another call has taken over the update; send one at a time")
        try:
            yield
        except BaseException:
            # A thread or task hears of its helpers' failures, and a named caller only of its own.
            heard = not isinstance(self._owner, str) or self._caller.get() == self._owner
            if heard and not first:
                self._told.add(self._owner)
            raise
        if first:
            caller = self._caller.get()
            self._owner = caller if isinstance(caller, str) else object()
            self._caller.set(self._owner)
            self._unfinished = self._unfinished - self._told | {self._owner}
            self._told.clear()
        if last:
            self._unfinished.discard(self._owner)

    def abandoning(self) -> bool:
        """Whether the caller may. Others that share in the update have yet to learn of its end."""
        caller, ousted = self._caller.get(), self._caller_is_ousted
        if ousted or isinstance(caller, str):
            self._told.add(caller)
        else:
            self._caller.set(None)
        return not ousted

    @property
    def _caller_is_ousted(self) -> bool:
        caller = self._caller.get()
        return caller in self._unfinished and caller != self._owner
