"""Both ends of an engine's own process: how it is started, and what it runs.

Nothing heavy is imported here, so that parent and child import torch at the same time.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
import traceback
from contextlib import suppress

from ramet.api.errors import EngineError, RametError
from ramet.api.options import EngineOptions
from ramet.front.channel import Channel
from ramet.front.garbage import hold_until_settled, settle_for_good
from ramet.front.transport import Order, Report, Started


class EngineProcess:
    """Starts loading at once. It ends when its parent does, however that happens."""

    def __init__(self, options: EngineOptions) -> None:
        self.options = options
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.PIPE,  # Never written to: the child watches for its end.
                pass_fds=[theirs.fileno()],
            )
        self.channel = Channel(ours)
        self.channel.put(options)
        self.channel.flush(wait=True)

    def stop(self) -> int:
        """Ends the process, which holds nothing that needs saving. Returns its exit status."""
        self._process.kill()
        return self._process.wait()

    def close(self) -> None:
        self.stop()
        self.channel.close()
        assert self._process.stdin is not None
        self._process.stdin.close()


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _main(channel: Channel) -> None:
    # A terminal or a service manager signals the whole group, and the parent has yet to drain.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    (options,) = channel.take(None)
    hold_until_settled()

    from ramet.front.step_loop import run_step_loop

    def take(wait: bool) -> list[Order]:
        channel.flush(wait)
        return channel.take(None if wait else 0)

    def post(report: Report) -> None:
        if isinstance(report, Started):
            settle_for_good()
        elif isinstance(report, BaseException):
            report = _portable(report)
        channel.put(report)
        channel.flush(wait=isinstance(report, BaseException))

    with suppress(ConnectionError):
        run_step_loop(options, take, post)


def _portable(error: BaseException) -> RametError:
    """Tracebacks and other libraries' exceptions do not survive pickling, so they are printed."""
    if not isinstance(error, RametError):
        traceback.print_exception(error)
        return EngineError(f"the engine failed to start: {type(error).__name__}: {error}")
    if isinstance(error, EngineError) and error.__cause__ is not None:
        traceback.print_exception(error.__cause__)
    return error


if __name__ == "__main__":
    _main(Channel(socket.socket(fileno=int(sys.argv[1]))))
