"""Logs as Chrome's trace JSON, which Perfetto opens."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ramet.api.errors import InvalidInputError
from ramet.trace.events import Schedule, read_events


def write_timeline(logs: Sequence[Path], output: Path) -> None:
    """Each log is a process, and time counts from the earliest event."""
    entries = [entry for number, log in enumerate(logs, 1) for entry in _entries(log, number)]
    if not entries:
        raise InvalidInputError(f"there are no events in {', '.join(map(str, logs))}")
    origin = min(entry["ts"] for entry in entries)
    for entry in entries:
        entry["ts"] -= origin
    try:
        if output.exists() and any(map(output.samefile, logs)):
            raise InvalidInputError(f"the output {output} is one of the logs")
        output.write_text(json.dumps({"traceEvents": entries}), encoding="utf-8")
    except OSError as error:
        raise InvalidInputError(f"cannot write {output}: {error.strerror}") from None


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
        if step and event.epoch:  # A log has no ends, so a step lasts until its run's next.
            step["dur"] = max(place["ts"] - step["ts"], 0)
        plan = event.plan
        tokens = {
            "prefill": plan.prefill_tokens,
            "decode": plan.decodes,
            "draft": plan.draft_tokens,
        }
        name = " + ".join(kind for kind, count in tokens.items() if count)
        step = place | {"ph": "X", "dur": 0, "name": name, "args": event.decisions()}
        yield step
        yield place | {"ph": "C", "name": "tokens", "args": tokens}
