"""The lines of an event log, checked as they are read."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from ramet.api.errors import InvalidInputError

Count = Annotated[int, Field(ge=0, lt=2**63)]
Histogram = dict[Count, Count]  # How many requests have each length.


class _Record(BaseModel):
    # Further fields are kept, so that a comparison covers them too.
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)


class _Event(_Record):
    epoch: Count
    time: Annotated[float, Field(ge=0, lt=2**53)]
    dp_rank: Count
    dp_size: Count
    tp_rank: Count
    tp_size: Count
    ep_rank: Count
    ep_size: Count

    @property
    def ranks(self) -> str:
        return (
            f"dp {self.dp_rank} of {self.dp_size}, tp {self.tp_rank} of {self.tp_size}, "
            f"ep {self.ep_rank} of {self.ep_size}"
        )

    def decisions(self) -> dict[str, Any]:
        """All but when and where it was written, with a plan's fields as `plan.tokens`."""
        fields = self.model_dump(exclude=set(_Event.model_fields) - {"epoch"})
        plan = fields.pop("plan") if isinstance(self, Schedule) else {}
        return {"epoch": self.epoch} | fields | {f"plan.{k}": value for k, value in plan.items()}


class PlanSummary(_Record):
    requests: Count
    tokens: Count
    decodes: Count
    draft_tokens: Count
    verified_positions: Count
    prefill_tokens: Count


class Schedule(_Event):
    event: Literal["schedule"]
    plan: PlanSummary


class Truncation(_Event):
    event: Literal["candidate_truncate"]
    candidate_count: Count
    digest: str
    before_k_histogram: Histogram
    after_k_histogram: Histogram
    structured_output_request_ids: list[int]


Event = Schedule | Truncation
_EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="event")])


def read_events(path: Path) -> Iterator[tuple[int, Event]]:
    """Each with its line number. Blank lines are skipped. An idle engine's log has none."""
    try:
        with path.open("rb") as lines:
            for number, line in enumerate(lines, start=1):
                if line.strip():
                    yield number, _parse(line.strip(), f"{path}:{number}")
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror}") from None


def _parse(line: bytes, place: str) -> Event:
    try:
        return _EVENT.validate_json(line, strict=True)
    except ValidationError as error:
        fault = error.errors()[0]
        field = ".".join(map(str, fault["loc"][1:])) or "not an event"
        cause = fault["msg"].replace("at line 1 column", "at column")
        raise InvalidInputError(f"{place}: {field:.80}: {cause:.200}") from None
