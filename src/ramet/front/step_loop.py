"""The step loop of an engine that has a thread or a process to itself."""

import time
from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING

from ramet.api.errors import EngineError
from ramet.api.messages import StepInput
from ramet.api.options import EngineOptions
from ramet.engine.core import Engine
from ramet.front.transport import Answer, Call, Order, Report, Started

if TYPE_CHECKING:
    from ramet.runner.parallel import RankLauncher

Take = Callable[[bool], list[Order]]  # All that has arrived. Told to wait, it returns at least one.
Post = Callable[[Report], None]


def run_step_loop(
    options: EngineOptions, take: Take, post: Post, launcher: "RankLauncher | None" = None
) -> None:
    """Posts `Started`, then outputs and answers. Its last report is the error that ended it."""
    try:
        engine = Engine(options, launcher)
    except BaseException as error:
        post(error)
        return
    post(Started(engine.limits, engine.folder))
    with closing(engine):
        ended = EngineError("the engine is closed")
        try:
            while _run_until_idle(engine, take(True), take, post):
                pass
        except BaseException as error:
            ended = EngineError(f"the engine failed: {type(error).__name__}: {error}")
            ended.__cause__ = error
        post(ended)


def _run_until_idle(engine: Engine, orders: list[Order], take: Take, post: Post) -> bool:
    """False once told to end."""
    while _turn(engine, orders, post):
        if not engine.busy:
            return True
        if spare := engine.seconds_to_spare():
            time.sleep(spare)
        orders = take(False)
    return False


def _turn(engine: Engine, orders: list[Order], post: Post) -> bool:
    """One step with all the input, and each call after what preceded it. False once told to end."""
    step_input, must_step = StepInput(), True
    for order in orders:
        if order is None:
            return False
        if isinstance(order, StepInput):
            step_input.requests += order.requests
            step_input.aborts += order.aborts
            must_step = True
            continue
        if must_step:
            _step(engine, step_input, post)
            step_input, must_step = StepInput(), False
        answer = _answer(engine, order)
        engine.check_ranks()  # Or held requests would wait for a call that can never succeed.
        post(answer)
    if must_step:
        _step(engine, step_input, post)
    return True


def _step(engine: Engine, step_input: StepInput, post: Post) -> None:
    if engine.busy or step_input.requests or step_input.aborts:
        output = engine.step(step_input)
        if output.scores is not None or output.tokens or output.failures:
            post(output)


def _answer(engine: Engine, call: Call) -> Answer:
    try:
        return Answer(value=getattr(engine, call.method)(*call.arguments))
    except Exception as error:
        return Answer(error=error)
