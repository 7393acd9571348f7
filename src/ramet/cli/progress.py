"""Shows how far a command has come."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress


def show_status(text: str) -> AbstractContextManager[object]:
    return Console(stderr=True).status(text)


@contextmanager
def show_progress(name: str, total: int, unit: str) -> Iterator[Callable[[int], None]]:
    """To be told how many are done. A bar on a terminal; a log gets a line for each tenth."""
    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    bar = Progress(*columns, console=console, refresh_per_second=2, disable=not console.is_terminal)
    task, tenths = bar.add_task(name, total=total), 0

    def update(done: int) -> None:
        nonlocal tenths
        if not bar.disable:
            bar.update(task, completed=done)
        elif 10 * done // total > tenths:
            tenths = 10 * done // total
            print(f"{name}: {done}/{total} {unit}", file=sys.stderr)

    with bar:
        yield update
