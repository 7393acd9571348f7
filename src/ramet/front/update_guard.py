"""Keeps an asynchronous door's weight updates apart, and ends one that cannot finish."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ramet.api.errors import EngineError
from ramet.front.transport import Transport
from ramet.front.update_owners import UpdateOwners

log = logging.getLogger("ramet")


class UpdateGuard:
    def __init__(self, transport: Transport, owners: UpdateOwners, silence_seconds: float) -> None:
        self._transport, self._owners, self._silence_seconds = transport, owners, silence_seconds
        self._sending = threading.Lock()
        self._countdown: threading.Timer | None = None

    @contextmanager
    def call(self, *, first: bool = False, last: bool = False) -> Iterator[None]:
        """Around each call of an update. Unless it is the `last`, another must follow in time."""
        if not self._sending.acquire(blocking=False):
            raise EngineError("another call is updating the weights; wait for it to return")
        try:
            with self._owners.call(first=first, last=last), self._timed(last):
                yield
        finally:
            self._sending.release()

    def stop_countdown(self) -> None:
        if self._countdown:
            self._countdown.cancel()

    @contextmanager
    def _timed(self, last: bool) -> Iterator[None]:
        try:
            self.stop_countdown()
            yield
            if not last:
                self._countdown = threading.Timer(self._silence_seconds, self._give_up)
                self._countdown.daemon = True
                self._countdown.start()
        except BaseException:
            self._abandon("one of its calls failed or was cancelled")
            raise

    def _give_up(self) -> None:
        self._abandon(f"it got no call for {self._silence_seconds:g} s (weight_update_timeout)")
        log.warning("gave up a weight update after %g s without a call", self._silence_seconds)

    def _abandon(self, cause: str) -> None:
        with suppress(EngineError):  # It is closed.
            self._transport.call("abandon_update", cause)
