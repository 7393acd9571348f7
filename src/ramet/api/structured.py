"""What a structured output must look like."""

import json
from typing import Annotated, Any, Self

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from ramet.api.settings import Settings

MAX_GRAMMAR_CHARACTERS = 200_000
# Given free whitespace, a model can write it for ever.
JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
Source = Annotated[str, Field(min_length=1, max_length=MAX_GRAMMAR_CHARACTERS)]


def _as_json_text(value: Any) -> Any:
    try:
        return json.dumps(value) if isinstance(value, dict) else value
    except (TypeError, RecursionError) as error:
        raise ValueError(f"cannot be written as JSON: {error}") from None


class StructuredOutputsParams(Settings):
    """Exactly one of the fields."""

    json_schema: Annotated[Source | None, BeforeValidator(_as_json_text)] = Field(
        default=None, validation_alias=AliasChoices("json", "json_schema")
    )
    """A JSON schema, as a dictionary or as text. Also spelled `json`."""

    regex: Source | None = None
    """A regular expression that the whole output matches."""

    choice: Annotated[tuple[Source, ...], Field(min_length=1)] | None = None
    """Strings, one of which is the output."""

    grammar: Source | None = None
    """A grammar, in Lark's notation or in GBNF."""

    @model_validator(mode="after")
    def _check_one(self) -> Self:
        if sum(value is not None for _, value in self) != 1:
            raise ValueError("give exactly one of json, regex, choice and grammar")
        if sum(map(len, self.choice or ())) > MAX_GRAMMAR_CHARACTERS:
            raise ValueError(f"choice has more than {MAX_GRAMMAR_CHARACTERS} characters")
        return self
