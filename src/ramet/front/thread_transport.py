"""Runs the step loop in a thread of this process."""

import queue
import threading
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ramet.api.errors import EngineError
from ramet.api.messages import EngineLimits, StepInput
from ramet.api.options import EngineOptions
from ramet.engine.core import Engine
from ramet.front.transport import Receiver


@dataclass(slots=True)
class _Call:
    method: str
    arguments: tuple[Any, ...]
    answer: Future[Any]


class ThreadTransport:
    """The engine lives wholly in the thread, since torch keeps its device and modes by thread."""

    def __init__(self, options: EngineOptions, receiver: Receiver) -> None:
        self._receiver = receiver
        self._inbox: queue.SimpleQueue[StepInput | _Call | None] = queue.SimpleQueue()  # None ends.
        self._unanswered: set[Future[Any]] = set()
        self._ending = threading.Lock()
        self._ended: EngineError | None = None
        started: Future[tuple[EngineLimits, Path]] = Future()
        self._thread = threading.Thread(
            target=self._serve, args=(options, started), name="ramet-engine", daemon=True
        )
        self._thread.start()
        try:
            self.limits, self.folder = started.result()
        except BaseException:
            self.close()
            raise

    def send(self, step_input: StepInput) -> None:
        self._inbox.put(step_input)

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        answer: Future[Any] = Future()
        answer.set_running_or_notify_cancel()  # Once sent, a call cannot be cancelled.
        with self._ending:
            if self._ended is not None:
                raise EngineError(*self._ended.args)
            self._unanswered.add(answer)
            self._inbox.put(_Call(method, arguments, answer))
        return answer

    def close(self) -> None:
        self._inbox.put(None)
        if threading.current_thread() is not self._thread:  # The garbage collector may run there.
            self._thread.join()

    def _serve(self, options: EngineOptions, started: Future[tuple[EngineLimits, Path]]) -> None:
        try:
            engine = Engine(options)
        except BaseException as error:
            started.set_exception(error)
            return
        started.set_result((engine.limits, engine.folder))
        with closing(engine):
            ended = EngineError("the engine is closed")
            try:
                while self._turn(engine):
                    pass
            except BaseException as error:
                ended = EngineError(f"the engine failed: {type(error).__name__}: {error}")
                ended.__cause__ = error
            with self._ending:
                self._ended = ended
            self._receiver.fail(ended)
            for answer in self._unanswered:
                answer.set_exception(EngineError(*ended.args))

    def _turn(self, engine: Engine) -> bool:
        """One step with all the input that is waiting, then any call. False once told to end."""
        step_input, call = StepInput(), None
        must_wait = not engine.busy
        while call is None and (must_wait or not self._inbox.empty()):
            message, must_wait = self._inbox.get(), False
            if message is None:
                return False
            if isinstance(message, _Call):
                call = message
            else:
                step_input.requests += message.requests
                step_input.aborts += message.aborts

        if engine.busy or step_input.requests:
            output = engine.step(step_input)
            if output.scores is not None or output.tokens:
                self._receiver.receive(output)
        if call is not None:
            try:
                call.answer.set_result(getattr(engine, call.method)(*call.arguments))
            except Exception as error:
                call.answer.set_exception(error)
            self._unanswered.remove(call.answer)
        return True
