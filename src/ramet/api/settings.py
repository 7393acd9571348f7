"""The base of all validated, immutable settings."""

import difflib
from collections.abc import Mapping
from typing import Any, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from ramet.api.errors import InvalidInputError


def expecting(forms: str) -> WrapValidator:
    """For a field of several forms: one message gives them all. No truth value is a number."""

    def validate(value: Any, parse: ValidatorFunctionWrapHandler) -> Any:
        try:
            if not isinstance(value, bool):
                return parse(value)
        except ValueError:
            pass
        raise ValueError(f"must be {forms}")

    return WrapValidator(validate)


class Settings(BaseModel):
    """Refuses unknown names and bad values with one line that names each cause."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            causes = "; ".join(self._describe(fault) for fault in error.errors())
            raise InvalidInputError(causes) from None

    def __setattr__(self, name: str, value: Any) -> None:
        raise InvalidInputError(
            f"{type(self).__name__} cannot be changed; replace({name}=...) makes a changed copy"
        )

    def given(self) -> dict[str, Any]:
        """The fields that were set, even if to their default."""
        return {name: getattr(self, name) for name in self.model_fields_set}

    def replace(self, **changes: Any) -> Self:
        """A validated copy with `changes`. Fields that were never set stay unset."""
        return type(self)(**(self.given() | changes))

    @classmethod
    def _describe(cls, fault: Mapping[str, Any]) -> str:
        name = ".".join(str(part) for part in fault["loc"])
        if fault["type"] == "extra_forbidden":
            close = difflib.get_close_matches(name, cls.model_fields, n=1)
            return f"unknown option {name!r}" + (f" (did you mean {close[0]!r}?)" if close else "")
        if fault["type"] == "missing":
            return f"{name} is required"
        cause = fault["msg"].removeprefix("Value error, ")
        return f"{name}={fault['input']!r:.60}: {cause}" if name else str(cause)
