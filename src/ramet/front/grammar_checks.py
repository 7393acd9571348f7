"""Checks grammars apart from the threads that tokenise, since a large one takes seconds."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from functools import lru_cache, partial

from ramet.api.structured import StructuredOutputsParams
from ramet.engine.grammars import COMPILED_GRAMMARS, COMPILER_THREADS, find_fault, refuse_fault

Unchecked = dict[StructuredOutputsParams, str]  # With the name that an error gives each.


class GrammarChecks:
    """Calls with equal grammars share one check, whether it has ended or is under way."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(COMPILER_THREADS, "ramet-check")
        self._fault = lru_cache(COMPILED_GRAMMARS)(find_fault)
        submit: Callable[..., Future[str | None]] = self._threads.submit
        self._checking = lru_cache(COMPILED_GRAMMARS)(partial(submit, find_fault))
        self._deferred: ContextVar[Unchecked | None] = ContextVar("deferred", default=None)

    def check(self, wanted: StructuredOutputsParams, name: str) -> None:
        """At once, unless the caller is within `deferring`."""
        deferred = self._deferred.get()
        if deferred is None:
            refuse_fault(self._fault(wanted), name)
        else:
            deferred.setdefault(wanted, name)

    def deferring[Built](self, build: Callable[[], Built]) -> tuple[Built, Unchecked]:
        """What `build` returns, and the grammars that must have `passed` before that is used."""
        unchecked: Unchecked = {}
        token = self._deferred.set(unchecked)
        try:
            return build(), unchecked
        finally:
            self._deferred.reset(token)

    async def passed(self, unchecked: Unchecked) -> None:
        """One at a time, so that a call with many grammars takes a single thread."""
        for wanted, name in unchecked.items():
            check = self._checking(wanted)
            if not check.done():  # Shielded, since a cancelled call must not cancel another's.
                await asyncio.shield(asyncio.wrap_future(check))
            refuse_fault(check.result(), name)

    def close(self) -> None:
        self._threads.shutdown()
