"""Reaches a step loop in a process of its own, which this process can never hold up."""

import threading
import time
from contextlib import suppress

from ramet.api.errors import EngineError
from ramet.api.messages import StepOutput, Tokens
from ramet.front.engine_process import EngineProcess
from ramet.front.merging import merge_tokens
from ramet.front.transport import Receiver, Report, Transport

# A GPU makes tokens faster than Python can pass them on one by one. After a delivery, tokens
# gather for this long for each running stream: 0.2 ms for a lone chat, and 0.1 s for 512 streams.
SECONDS_PER_STREAM = 2e-4


class ProcessTransport(Transport):
    """Takes `process` over."""

    def __init__(self, process: EngineProcess, receiver: Receiver) -> None:
        self._process = process
        self._closing = False
        self._gathered: list[Tokens] = []
        self._delivered_at = 0.0
        self._streams = 0  # That went on in the newest step.
        self._threads = [
            threading.Thread(target=work, name=f"ramet-engine-{name}", daemon=True)
            for name, work in (("writer", self._write), ("reader", self._read))
        ]
        super().__init__(receiver)

    def close(self) -> None:
        self._closing = True
        self._process.stop()
        self._orders.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():  # The garbage collector may run there.
                thread.join()
        self._process.close()

    def _launch(self) -> None:
        for thread in self._threads:
            thread.start()

    def _write(self) -> None:
        channel = self._process.channel
        with suppress(ConnectionError):  # The reader reports it.
            while None not in (orders := self._take_orders(wait=True)):
                for order in orders:
                    channel.put(order)
                channel.flush(wait=True)

    def _read(self) -> None:
        try:
            ended = self._relay()
        except ConnectionError:
            died = f"the engine's process died with exit status {self._process.stop()}"
            ended = EngineError("the engine is closed" if self._closing else died)
        except Exception as error:
            ended = EngineError(f"the engine's output was lost: {type(error).__name__}: {error}")
            ended.__cause__ = error
        self._dispatch(ended)

    def _relay(self) -> BaseException:
        """Passes reports on, and returns the last."""
        while True:
            timeout = max(self._due - time.monotonic(), 0) if self._gathered else None
            reports: list[Report] = self._process.channel.take(timeout)
            for report in reports:
                if isinstance(report, StepOutput):
                    self._gather(report)
                    continue
                self._deliver()  # A caller counts on having all that came before its answer.
                if isinstance(report, BaseException):
                    return report
                self._dispatch(report)
            if time.monotonic() >= self._due:
                self._deliver()

    @property
    def _due(self) -> float:
        return self._delivered_at + self._streams * SECONDS_PER_STREAM

    def _gather(self, output: StepOutput) -> None:
        if output.scores is not None or output.failures:
            self._dispatch(StepOutput(output.scores, failures=output.failures))
        if output.tokens:
            self._gathered += output.tokens
            self._streams = sum(part.running for part in output.tokens)

    def _deliver(self) -> None:
        if self._gathered:
            merged, self._gathered = merge_tokens(self._gathered), []
            self._dispatch(StepOutput(tokens=merged))
            self._delivered_at = time.monotonic()
