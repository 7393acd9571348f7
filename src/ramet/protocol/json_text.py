"""Writes replies and rows as JSON. Within them, `bytes` are JSON that is already written."""

import json
from typing import Any

import orjson


def write_json(value: Any) -> bytes:
    try:
        return orjson.dumps(value, orjson.Fragment)
    except TypeError:  # JSON can spell half a surrogate pair and an integer of over 64 bits.
        return json.dumps(value, default=json.loads).encode()
