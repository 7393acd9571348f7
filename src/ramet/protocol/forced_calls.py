"""The grammar of a turn that must call a tool, in the format that `TurnParser` reads."""

import json
from collections.abc import Sequence

from ramet.api.errors import InvalidInputError
from ramet.api.structured import JSON_LAYOUT, MAX_GRAMMAR_CHARACTERS, StructuredOutputsParams
from ramet.protocol.conversation import Function
from ramet.protocol.turn_parser import CALL, END_CALL
from ramet.protocol.wire import Json
from ramet.text.tokenizer import Tokenizer

_COMBINING = {"allOf", "anyOf", "oneOf", "$ref"}  # Each may bring in further arguments.


def call_grammar(
    functions: Sequence[Function], several: bool, tokenizer: Tokenizer
) -> StructuredOutputsParams:
    """Names and schemas enter it only as JSON values, so they cannot add to its rules."""
    lines = [
        r'start: call ("\n" call)*' if several else "start: call",
        rf'call: {_tag(CALL, tokenizer)} "\n" body "}}\n" {_tag(END_CALL, tokenizer)}',
        "body: " + " | ".join(f"function_{index}" for index in range(len(functions))),
    ]
    for index, function in enumerate(functions):
        opening = f'{{"name": {json.dumps(function.name, ensure_ascii=False)}, "arguments": '
        lines.append(f"function_{index}: {json.dumps(opening)} %json {_arguments(function)}")
    if len(grammar := "\n".join(lines)) > MAX_GRAMMAR_CHARACTERS:
        raise InvalidInputError(
            f"tools: forcing a call would take a grammar of {len(grammar)} characters, "
            f"above the limit of {MAX_GRAMMAR_CHARACTERS}"
        )
    return StructuredOutputsParams(grammar=grammar)


def _arguments(function: Function) -> str:
    given = function.parameters or {"properties": {}}
    schema = {"type": "object", **given, "x-guidance": JSON_LAYOUT}
    if _lists_every_argument(given):
        schema.setdefault("additionalProperties", False)  # The function would not take them.
    if schema["type"] != "object":
        raise InvalidInputError(f"tools: the parameters of {function.name!r:.60} must be an object")
    return json.dumps(schema)


def _lists_every_argument(parameters: Json) -> bool:
    listed, required = parameters.get("properties"), parameters.get("required", [])
    if not (isinstance(listed, dict) and isinstance(required, list)):
        return False
    return not _COMBINING & parameters.keys() and listed.keys() >= {*map(str, required)}


def _tag(spelling: str, tokenizer: Tokenizer) -> str:
    """A literal never matches an added token, which is how most models write these tags."""
    token = tokenizer.pretrained.get_added_vocab().get(spelling)
    return json.dumps(spelling) if token is None else f"<[{token}]>"
