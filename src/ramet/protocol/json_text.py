"""JSON, quickly. In a value to be written, `bytes` are JSON that is already written."""

import json
from typing import Any

import orjson
from pydantic_core import from_json


def read_json(text: str | bytes) -> Any:
    """By pydantic's parser, which unlike orjson's is exact for any integer."""
    try:
        return from_json(text, cache_strings="keys")
    except ValueError:  # Also for half a surrogate pair and for deep nesting, which are valid.
        return json.loads(text)


def write_json(value: Any) -> bytes:
    try:
        return orjson.dumps(value, orjson.Fragment)
    except TypeError:  # JSON can spell half a surrogate pair and an integer of over 64 bits.
        loose = json.dumps(value, default=json.loads)
        return json.dumps(json.loads(loose, parse_constant=lambda _: None)).encode()  # No NaN.
