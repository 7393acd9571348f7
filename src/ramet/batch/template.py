"""Prompts made from a row's columns."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ramet.api.errors import InvalidInputError

_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


class Template:
    """`{name}` is a column, and a doubled brace is a brace. Values are never read as templates."""

    def __init__(self, source: str) -> None:
        self._source = source
        self.columns = list(dict.fromkeys(filter(None, _FIELD.findall(source))))
        if not self.columns:
            raise InvalidInputError("the template names no column; write one as in {text}")

    def values(self, row: Mapping[str, Any]) -> dict[str, str]:
        values = {name: _as_text(row.get(name), name) for name in self.columns}
        if not any(value.strip() for value in values.values()):
            raise InvalidInputError(f"the row is empty in {', '.join(self.columns)}")
        return values

    def fill(self, values: Mapping[str, str], escape: Callable[[str], str] = str) -> str:
        return _FIELD.sub(lambda at: escape(values[at[1]]) if at[1] else at[0][0], self._source)


def _as_text(value: Any, name: str) -> str:
    if value is None:
        raise InvalidInputError(f"the row has no {name}")
    try:
        if isinstance(value, list | dict | np.ndarray):
            return json.dumps(value, ensure_ascii=False, default=_spelled)
        return str(_spelled(value))
    except UnicodeDecodeError:
        raise InvalidInputError(f"{name} holds bytes that are not UTF-8 text") from None


def _spelled(value: Any) -> Any:
    """`str` would leave out the middle of an array, and show bytes as Python's source."""
    if isinstance(value, np.ndarray):
        return value.tolist()
    return value.decode() if isinstance(value, bytes) else str(value)
