"""`response_format` and `structured_outputs`. Schemas are only read later, off the event loop."""

from typing import Annotated, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from ramet.api.settings import expecting
from ramet.api.structured import StructuredOutputsParams
from ramet.protocol.wire import Json, Many, Wire


class NamedSchema(Wire):
    name: str | None = None
    description: str | None = None
    """Like the name and the schema itself, it is not shown to the model."""

    content: Json = Field(alias="schema")
    strict: bool = True
    """The output is held to the schema either way."""


class ResponseFormat(Wire):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("type=json_schema and the field json_schema go together")
        return self

    def as_structured_outputs(self) -> "StructuredOutputs | None":
        if self.json_schema:
            return StructuredOutputs.model_validate({"json": self.json_schema.content})
        return StructuredOutputs(json_object=True) if self.type == "json_object" else None


class StructuredOutputs(Wire):
    """As vLLM has it. Exactly one of the fields."""

    json_schema: Annotated[Json | str | None, expecting("a JSON schema, as an object or text")] = (
        Field(default=None, validation_alias=AliasChoices("json", "json_schema"))
    )
    json_object: bool = False
    regex: str | None = None
    choice: Many[Annotated[str, Field(min_length=1)]] | None = None
    grammar: str | None = None

    @model_validator(mode="after")
    def _check_one(self) -> Self:
        if sum(value not in (None, False) for _, value in self) != 1:
            raise ValueError("give exactly one of json, json_object, regex, choice and grammar")
        return self

    def params(self) -> StructuredOutputsParams:
        return StructuredOutputsParams(
            **{name: getattr(self, name) for name in self.model_fields_set}
        )
