"""`ramet trace`."""

from pathlib import Path
from typing import Annotated

import typer

from ramet.trace.agreement import first_difference
from ramet.trace.summary import summarise
from ramet.trace.timeline import write_timeline

trace = typer.Typer(
    help="Read the files that --event-log writes.", no_args_is_help=True, rich_markup_mode=None
)

Log = Annotated[Path, typer.Argument(help="An event log.", readable=False)]
Logs = Annotated[list[Path], typer.Argument(help="Event logs.", readable=False)]


@trace.command()
def summary(logs: Logs) -> None:
    """Print each log's steps, tokens and horizons."""
    print(*map(summarise, logs), sep="\n")


@trace.command()
def compare(first: Log, second: Log) -> None:
    """Say whether two logs agree, times and ranks aside. Exits with 1 if they do not."""
    if difference := first_difference(first, second):
        print("the logs differ:", difference)
        raise typer.Exit(1)
    print("the logs agree")


@trace.command()
def timeline(
    logs: Logs,
    output: Annotated[
        Path, typer.Option(help="The JSON to write.", metavar="FILE", readable=False)
    ],
) -> None:
    """Export a timeline that Perfetto opens."""
    write_timeline(logs, output)
