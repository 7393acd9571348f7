"""Logs as Chrome's trace JSON, which Perfetto opens."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from ramet.api.errors import InvalidInputError
from ramet.trace.events import Schedule, read_events


def write_timeline(logs: Sequence[Path], output: Path) -> None:
    """Each log is a process, and time counts from the earliest event."""
    try:
        if output.exists() and any(map(output.samefile, logs)):
            raise InvalidInputError(f"the output {output} is one of the logs")
        # A day's entries would not fit in memory, and a log may be a pipe, which is read once.
        with TemporaryFile("w+", encoding="utf-8") as spool:
            origin = _spool(logs, spool)
            spool.seek(0)
            with output.open("w", encoding="utf-8") as file:
                opening = '{"traceEvents": ['
                for line in spool:
                    time, members = line.split("{", 1)
                    file.write(f'{opening}{{"ts": {int(time) - origin}, {members}')
                    opening = ","
                file.write("]}")
    except OSError as error:
        raise InvalidInputError(f"cannot write {output}: {error.strerror}") from None


def _spool(logs: Sequence[Path], spool: IO[str]) -> int:
    """Writes a line for each entry: its time, then the rest. Returns the earliest time."""
    origin: int | None = None
    for number, log in enumerate(logs, 1):
        for entry in _entries(log, number):
            time = entry.pop("ts")
            origin = time if origin is None else min(origin, time)
            spool.write(f"{time}{json.dumps(entry)}\n")
    if origin is None:
        raise InvalidInputError(f"there are no events in {', '.join(map(str, logs))}")
    return origin


def _entries(log: Path, process: int) -> Iterator[dict[str, Any]]:
    step: dict[str, Any] | None = None
    for index, (_, event) in enumerate(read_events(log)):
        place = {"pid": process, "tid": process, "ts": round(event.time * 1e6)}
        if index == 0:
            title = {"name": f"{log.name} ({event.ranks})"}
            yield place | {"ph": "M", "name": "process_name", "args": title}
        if not isinstance(event, Schedule):
            yield place | {"ph": "i", "s": "t", "name": event.event, "args": event.decisions()}
            continue
        if step:
            if event.epoch:  # A log has no ends, so a step lasts until its run's next.
                step["dur"] = max(place["ts"] - step["ts"], 0)
            yield step
        plan = event.plan
        tokens = {
            "prefill": plan.prefill_tokens,
            "decode": plan.decodes,
            "draft": plan.draft_tokens,
        }
        name = " + ".join(kind for kind, count in tokens.items() if count)
        step = place | {"ph": "X", "dur": 0, "name": name, "args": event.decisions()}
        yield place | {"ph": "C", "name": "tokens", "args": tokens}
    if step:
        yield step
