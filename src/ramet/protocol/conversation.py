"""Messages and tools, and what a chat template is given for them."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from ramet.api.chat import ChatOptions
from ramet.api.errors import InvalidInputError
from ramet.api.settings import expecting
from ramet.protocol.limits import MAX_MESSAGES
from ramet.protocol.served import ServedModel
from ramet.protocol.wire import Json, Many, Wire


def _as_object(arguments: Any) -> Any:
    """The wire carries arguments as JSON text, and templates expect an object."""
    try:
        return json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        raise ValueError("must be a JSON object") from None


def _all_finite(given: Any) -> Any:
    """pydantic would report each of millions of infinite numbers."""
    try:
        json.dumps(given, allow_nan=False)
    except (ValueError, RecursionError):
        raise ValueError("must have finite numbers, and a moderate depth") from None
    return given


_Object = Annotated[dict[str, JsonValue], BeforeValidator(_all_finite)]


class TextPart(Wire):
    type: Literal["text"]
    text: str


class CalledFunction(Wire):
    name: str
    arguments: Annotated[_Object, BeforeValidator(_as_object, json_schema_input_type=str)]
    parsed_arguments: Any = Field(default=None, exclude=True)  # Added by OpenAI's client.


class ToolCall(Wire):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int | None = Field(default=None, exclude=True)  # Left in a call that was streamed.


class Message(Wire):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        str | Many[TextPart] | None,
        expecting("a string or a list of parts of type text, with no other fields"),
    ] = None
    name: str | None = None
    tool_calls: Many[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    annotations: Annotated[list[Any], Field(max_length=0)] | None = Field(None, exclude=True)
    parsed: Any = Field(default=None, exclude=True)  # Added by OpenAI's client.

    def for_template(self, knows_developer: bool) -> Json:
        message = self.model_dump(exclude_none=True)
        if self.role == "developer" and not knows_developer:  # It would drop the message.
            message["role"] = "system"
        if self.role == "assistant":
            message.setdefault("content", "")
        if thought := self.reasoning_content or self.reasoning:
            message["reasoning_content"] = message["reasoning"] = thought
        if not self.tool_calls:  # Templates test for the key.
            message.pop("tool_calls", None)
        return message


Messages = Annotated[Many[Message], Field(min_length=1, max_length=MAX_MESSAGES)]


class Function(Wire):
    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    parameters: _Object | None = None
    strict: bool | None = None
    """Needs a `tool_choice` that forces a call."""


class Tool(Wire):
    type: Literal["function"]
    function: Function


class FunctionName(Wire):
    name: str


class NamedTool(Wire):
    type: Literal["function"]
    function: FunctionName


class TemplateFields(Wire):
    """The fields beside `messages` that shape a chat prompt."""

    tools: Many[Tool] | None = None
    tool_choice: Annotated[
        Literal["auto", "none", "required"] | NamedTool,
        expecting('auto, none, required or {"type": "function", "function": {"name": ...}}'),
    ] = "auto"
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: _Object | None = None
    """More variables for the template, such as `enable_thinking`."""

    @model_validator(mode="after")
    def _check_tool_choice(self) -> Self:
        if self.tool_choice not in ("auto", "none") and not self.forced_functions:
            raise ValueError("tool_choice forces a call to a function that is not in tools")
        return self

    @property
    def forced_functions(self) -> list[Function]:
        """The reply must call one of these, if there are any."""
        functions = [tool.function for tool in self.offered_tools]
        if isinstance(choice := self.tool_choice, NamedTool):
            return [function for function in functions if function.name == choice.function.name]
        return functions if choice == "required" else []

    @property
    def offered_tools(self) -> list[Tool]:
        return self.tools if self.tools and self.tool_choice != "none" else []

    def _for_template(
        self, messages: list[Message], served: ServedModel
    ) -> tuple[list[Json], ChatOptions]:
        tools: list[Any] = [tool.model_dump(exclude_none=True) for tool in self.offered_tools]
        source = served.template_source(with_tools=bool(tools))
        if not source:
            raise InvalidInputError(
                "the model has no chat template: use /v1/completions, or set --chat-template"
            )
        if tools and not ("tools" in source and "<tool_call>" in source):
            raise InvalidInputError(
                "tools are not supported with this model: its chat template does not present "
                "them in the Hermes format, with <tool_call>"
            )
        options = ChatOptions(
            chat_template=served.chat_template,
            tools=tools or None,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            chat_template_kwargs=self.chat_template_kwargs,
        )
        knows_developer = "developer" in source
        return [message.for_template(knows_developer) for message in messages], options
