"""What a structured output must look like."""

import json
import re
from typing import Annotated, Any, Self

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from ramet.api.settings import Settings

MAX_GRAMMAR_CHARACTERS = 200_000
_EXACTLY_ONE = "give exactly one of json, json_object, regex, choice and grammar"
# Given free whitespace, a model can write it for ever.
JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
Source = Annotated[str, Field(min_length=1, max_length=MAX_GRAMMAR_CHARACTERS)]
# JSON Schema's keywords that constrain a value, and those that only describe one.
_CONSTRAINING = re.compile(
    r"type|enum|const|\$(dynamicR|r)ef|(all|any|one)Of|not|if|required|format|pattern|multipleOf"
    r"|(min|max)(imum|Length|Items|Properties)|exclusiveM(in|ax)imum"
    r"|(additional|pattern|unevaluated)Properties|(prefix|unique|unevaluated)Items"
    r"|properties|items|contains|propertyNames|dependen(cies|tRequired|tSchemas)"
)
_DESCRIBING = re.compile(r"\$.*|x-.*|title|description|default|examples|definitions|deprecated")


def as_meant(schema: dict[str, Any]) -> dict[str, Any]:
    """JSON Schema lets any value pass a schema of unknown keys, and any text one without a type."""
    keywords = {*filter(_CONSTRAINING.fullmatch, schema)}
    if "properties" in keywords and keywords <= {"properties", "required", "additionalProperties"}:
        return {"type": "object"} | schema
    if keywords:
        return schema
    if unknown := [key for key in schema if not _DESCRIBING.fullmatch(key)]:
        raise ValueError(
            f"the schema has no keyword such as type, only {unknown!r:.80}, so it would allow any "
            'JSON; give the schema itself, as in {"type": "object", "properties": {...}}'
        )
    return schema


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

    @model_validator(mode="before")
    @classmethod
    def _read_json_object(cls, given: Any) -> Any:
        if not isinstance(given, dict) or type(given.get("json_object")) is not bool:
            return given
        others = {name: value for name, value in given.items() if name != "json_object"}
        if given["json_object"] and any(value is not None for value in others.values()):
            raise ValueError(_EXACTLY_ONE)
        return {"json": {"type": "object"}} if given["json_object"] else others

    @model_validator(mode="after")
    def _check_one(self) -> Self:
        if sum(value is not None for _, value in self) != 1:
            raise ValueError(_EXACTLY_ONE)
        if sum(map(len, self.choice or ())) > MAX_GRAMMAR_CHARACTERS:
            raise ValueError(f"choice has more than {MAX_GRAMMAR_CHARACTERS} characters")
        return self
