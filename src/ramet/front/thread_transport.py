"""Runs the step loop in a thread of this process."""

import threading
from typing import TYPE_CHECKING

from ramet.api.options import EngineOptions
from ramet.front.step_loop import run_step_loop
from ramet.front.transport import Receiver, Transport

if TYPE_CHECKING:
    from ramet.runner.parallel import RankLauncher


class ThreadTransport(Transport):
    """The engine lives wholly in the thread, since torch keeps its device and modes by thread."""

    def __init__(
        self, options: EngineOptions, receiver: Receiver, launcher: "RankLauncher | None" = None
    ) -> None:
        self._thread = threading.Thread(
            target=run_step_loop,
            args=(options, self._take_orders, self._dispatch, launcher),
            name="ramet-engine",
            daemon=True,
        )
        super().__init__(receiver)

    def close(self) -> None:
        self._orders.put(None)
        if threading.current_thread() is not self._thread:  # The garbage collector may run there.
            self._thread.join()

    def _launch(self) -> None:
        self._thread.start()
