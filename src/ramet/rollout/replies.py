"""Waits for several actors at once, and turns the first failure into an error that names it."""

import asyncio
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import ray
from ray.exceptions import RayActorError, RayTaskError

from ramet.api.errors import EngineError, RametError

Calls = Mapping[str, Any]  # Ray's reference to each reply, by the name of who gives it.


def collect(calls: Calls) -> list[Any]:
    """In the order of `calls`. A failure is raised at once, as the others may be waiting on it."""
    names, replies = {call: name for name, call in calls.items()}, {}
    try:
        while pending := [call for call in names if call not in replies]:
            (call,), _ = ray.wait(pending)
            with _explained(names[call]):
                replies[call] = ray.get(call)
    except RametError:
        ignore(pending)
        raise
    return [replies[call] for call in names]


def ignore(calls: Iterable[Any]) -> None:
    """Ray prints the traceback of each failed call that nobody has asked for."""
    for call in calls:
        call.future()


async def collect_async(calls: Calls) -> list[Any]:
    async def reply(name: str) -> Any:
        with _explained(name):
            return await calls[name]

    return await asyncio.gather(*map(reply, calls))


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except RayActorError as error:
        raise EngineError(f"{name} has died; shut the pool down and create another") from error
    except RayTaskError as error:
        cause = error.cause
        if isinstance(cause, RametError):
            raise type(cause)(f"{name}: {cause}") from None
        raise EngineError(f"{name} failed: {type(cause).__name__}: {cause}") from error
