"""A log's totals."""

from collections import Counter
from pathlib import Path

from ramet.trace.events import Schedule, read_events


def summarise(path: Path) -> str:
    totals: Counter[str] = Counter()
    before: Counter[int] = Counter()
    after: Counter[int] = Counter()
    ranks: dict[str, None] = {}
    largest, seconds, previous = 0, 0.0, 0.0
    for _, event in read_events(path):
        ranks[event.ranks] = None
        if isinstance(event, Schedule):
            # An engine appends to its file, and counts epochs from 0.
            if event.epoch == 0 or not totals["steps"]:
                totals["runs"] += 1
            else:
                seconds += event.time - previous
            plan, previous = event.plan, event.time
            largest = max(largest, plan.requests)
            totals["steps"] += 1
            totals["prefill tokens"] += plan.prefill_tokens
            totals["decodes"] += plan.decodes
            totals["draft tokens"] += plan.draft_tokens
            totals["verified positions"] += plan.verified_positions
        else:
            before.update(event.before_k_histogram)
            after.update(event.after_k_histogram)
    if not ranks:
        return f"{path} has no events"
    rows = {
        "ranks": "; ".join(ranks),
        **totals,
        "seconds": f"{seconds:.3f}",
        "most requests in a step": largest,
        "drafts by length": _spell(before),
        "drafts by horizon": _spell(after),
    }
    return "\n".join([str(path), *(f"  {name:<25}{value}" for name, value in rows.items())])


def _spell(histogram: Counter[int]) -> str:
    return ", ".join(f"{length}: {count}" for length, count in sorted(histogram.items())) or "none"
