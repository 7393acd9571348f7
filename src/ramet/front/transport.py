"""How an asynchronous front door reaches a step loop that runs elsewhere."""

import queue
import threading
from abc import ABC, abstractmethod
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from ramet.api.errors import EngineError
from ramet.api.messages import EngineLimits, StepInput, StepOutput


@dataclass(slots=True)
class Call:
    method: str
    arguments: tuple[Any, ...]


@dataclass(slots=True)
class Answer:
    """To the oldest unanswered call."""

    value: Any = None
    error: Exception | None = None


@dataclass(slots=True)
class Started:
    limits: EngineLimits
    folder: Path


Order = StepInput | Call | None  # None ends the loop.
Report = Started | StepOutput | Answer | BaseException  # An exception is the last.


class Receiver(Protocol):
    """Called in order, from one thread of the transport's."""

    def receive(self, output: StepOutput) -> None: ...

    def fail(self, error: EngineError) -> None:
        """The loop was closed or has died. Nothing follows."""


class Transport(ABC):
    """Any thread may call it. Only its construction and `close` block.

    A subclass carries `_orders` to the loop, and passes the loop's reports to `_dispatch`.
    """

    def __init__(self, receiver: Receiver) -> None:
        self._receiver = receiver
        self._orders: queue.SimpleQueue[Order] = queue.SimpleQueue()
        self._unanswered: deque[Future[Any]] = deque()
        self._ending = threading.Lock()
        self._ended: EngineError | None = None
        self._started: Future[Started] = Future()
        self._launch()
        try:
            started = self._started.result()
        except BaseException:
            self.close()
            raise
        self.limits, self.folder = started.limits, started.folder

    def send(self, step_input: StepInput) -> None:
        """Submits requests and aborts. Does nothing once the loop has ended."""
        self._orders.put(step_input)

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        """Calls a method of the engine between steps, after all that was sent before."""
        answer: Future[Any] = Future()
        answer.set_running_or_notify_cancel()  # Once sent, a call cannot be cancelled.
        with self._ending:
            if self._ended is not None:
                raise EngineError(*self._ended.args)
            self._unanswered.append(answer)
            self._orders.put(Call(method, arguments))
        return answer

    @abstractmethod
    def close(self) -> None:
        """Ends the loop and waits until it has freed the engine."""

    @abstractmethod
    def _launch(self) -> None: ...

    def _take_orders(self, wait: bool) -> list[Order]:
        orders = [self._orders.get()] if wait else []
        while not self._orders.empty():
            orders.append(self._orders.get())
        return orders

    def _dispatch(self, report: Report) -> None:
        if isinstance(report, StepOutput):
            self._receiver.receive(report)
        elif isinstance(report, Started):
            self._started.set_result(report)
        elif isinstance(report, Answer):
            if report.error is None:
                self._unanswered.popleft().set_result(report.value)
            else:
                self._unanswered.popleft().set_exception(report.error)
        elif not self._started.done():
            self._started.set_exception(report)
        else:
            assert isinstance(report, EngineError)
            with self._ending:
                self._ended = report
            self._receiver.fail(report)
            for answer in self._unanswered:
                answer.set_exception(EngineError(*report.args))
