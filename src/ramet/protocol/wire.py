"""The bases of request bodies."""

from abc import abstractmethod
from itertools import batched
from typing import Annotated, Any, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StrictInt,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from ramet.protocol.served import ServedModel

Json = dict[str, Any]
Item = TypeVar("Item")  # A `type` statement would put the alias's name into the OpenAPI schema.
Many = Annotated[list[Item], Field(fail_fast=True)]  # However many items are bad, one error.
TokenIds = Many[StrictInt]

_MOST_FIELDS = 256  # Each unknown one would be an error of its own.


def _in_parts(given: Any, parse: ValidatorFunctionWrapHandler) -> Any:
    if isinstance(given, dict) and len(given) > _MOST_FIELDS:
        for part in batched(given.items(), _MOST_FIELDS):
            parse(dict(part))
    return parse(given)


FAIL_EARLY = WrapValidator(_in_parts)  # For a mapping, as `Many` is for a list.


class Wire(BaseModel):
    """Refuses unknown fields. As in OpenAI's API, null is the same as leaving a field out."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("must be a JSON object")
        if len(given) > _MOST_FIELDS:
            raise ValueError(f"an object has {len(given)} fields, most of which are not supported")
        return {name: value for name, value in given.items() if value is not None}


class ModelRequest(Wire):
    model: str | None = None
    """One of the served model's names."""

    def check(self, served: ServedModel) -> None:
        """Refuses what can be refused without tokenising."""
        served.check_name(self.model)


class WorkRequest(ModelRequest):
    """A request that runs the model."""

    priority: Annotated[int, Field(ge=-(2**31), lt=2**31)] = 0
    """Lower runs first."""

    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None = None
    """Only requests with the same salt share cached prefixes."""

    user: str | None = None
    """Has no effect."""

    @property
    @abstractmethod
    def sequences(self) -> int:
        """How many places it takes in the queue."""
