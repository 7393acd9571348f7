"""How an asynchronous front door reaches a step loop that runs elsewhere."""

from concurrent.futures import Future
from pathlib import Path
from typing import Any, Protocol

from ramet.api.errors import EngineError
from ramet.api.messages import EngineLimits, StepInput, StepOutput


class Receiver(Protocol):
    """Called in order, from one thread of the transport's."""

    def receive(self, output: StepOutput) -> None: ...

    def fail(self, error: EngineError) -> None:
        """The loop was closed or has died. Nothing follows."""


class Transport(Protocol):
    """Any thread may call it. Only `close` blocks."""

    limits: EngineLimits
    folder: Path

    def send(self, step_input: StepInput) -> None:
        """Submits requests and aborts. Does nothing once the loop has ended."""

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        """Calls a method of the engine between steps, after all that was sent before."""

    def close(self) -> None:
        """Ends the loop and waits until it has freed the engine."""
