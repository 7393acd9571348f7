"""Runs native code that recurses deeply. Overflowing a stack there would end the process."""

import threading
from collections.abc import Callable
from concurrent.futures import Future

USUAL_STACK_BYTES = 2**23
_STARTING = threading.Lock()  # Python has one stack size for all the threads that a process starts.


def call_on_deep_stack[Result](function: Callable[[], Result], extra_bytes: int) -> Result:
    """In a thread of its own, so that the stack's memory is given back afterwards."""
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    with _STARTING:
        usual = threading.stack_size(USUAL_STACK_BYTES + extra_bytes + -extra_bytes % 2**20)
        try:
            threading.Thread(target=run, name="ramet-deep-stack", daemon=True).start()
        finally:
            threading.stack_size(usual)
    return outcome.result()
