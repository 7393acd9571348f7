"""Reads what each row asks for."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from ramet.api.errors import InvalidInputError
from ramet.api.sampling import SamplingParams
from ramet.batch.config import ProcessorConfig
from ramet.batch.template import Template
from ramet.batch.work import Ask, Call, Row, Work

PROMPT_COLUMNS = ("messages", "prompt")
PARAMS_COLUMN = "sampling_params"
CALL_COLUMNS = ("custom_id", "method", "url", "body")
CHAT_URL, COMPLETIONS_URL = "/v1/chat/completions", "/v1/completions"
RERANK_URLS = ("/v1/rerank", "/v2/rerank", "/rerank")


class RequestReader:
    """Reads plain rows, or with `calls` the lines of an OpenAI Batch file."""

    def __init__(self, config: ProcessorConfig, calls: bool = False) -> None:
        self._defaults = config.default_params()
        self._template = Template(config.template) if config.template else None
        self._read = self._call if calls else self._ask
        # Rows with equal settings share one object, which is checked and sent once a batch.
        self._params_of = lru_cache(1024)(self._parse_params)

    def __call__(self, work: Work) -> None:
        work.request = self._read(work.row)

    def _ask(self, row: Row) -> Ask:
        params = self._params(row.get(PARAMS_COLUMN))
        if self._template:
            return Ask(params, values=self._template.values(row))
        if (messages := _plain(row.get("messages"))) not in (None, ""):
            return Ask(params, messages=_read_messages(messages))
        prompt = _plain(row.get("prompt"))
        if prompt is None:
            raise InvalidInputError("the row has no prompt or messages")
        if not isinstance(prompt, str | list | tuple):
            raise InvalidInputError(f"the prompt must be text or token ids, not {prompt!r:.60}")
        if not (prompt.strip() if isinstance(prompt, str) else prompt):
            raise InvalidInputError("the prompt is empty")
        return Ask(params, prompt=prompt if isinstance(prompt, str) else _read_ids(prompt))

    def _params(self, given: Any) -> SamplingParams:
        if given is None or given == "":
            return self._defaults
        if isinstance(given, SamplingParams):
            return self._defaults.replace(**given.given())
        return self._params_of(given if isinstance(given, str) else _as_json(given))

    def _parse_params(self, text: str) -> SamplingParams:
        given = _parse_json(text, PARAMS_COLUMN)
        if not isinstance(given, dict):
            raise InvalidInputError(f"{PARAMS_COLUMN} must be an object, not {given!r:.60}")
        if isinstance(bias := given.get("logit_bias"), dict):
            given["logit_bias"] = _without_nulls(bias)
        return self._defaults.replace(**_without_nulls(given))

    def _call(self, row: Row) -> Call:
        custom_id, method, url, body = map(row.get, CALL_COLUMNS)
        if type(custom_id) not in (str, int) or custom_id == "":
            raise InvalidInputError("custom_id must be a string that is not empty")
        if method not in (None, "POST"):
            raise InvalidInputError(f"method must be POST, not {method!r:.60}")
        if url not in (known := (CHAT_URL, COMPLETIONS_URL, *RERANK_URLS)):
            raise InvalidInputError(f"url must be one of {', '.join(known)}, not {url!r:.60}")
        if not isinstance(body, dict):
            raise InvalidInputError("body must be a JSON object")
        if body.get("stream"):
            raise InvalidInputError("a batch cannot stream")
        if self._defaults.seed is not None and url not in RERANK_URLS:
            body = {"seed": self._defaults.seed} | body
        return Call(url, body)


def without_padding(row: Row, from_arrow: Row) -> Row:
    """In Arrow a tool call or a schema has those of all rows merged into it.

    Only objects that are part of `from_arrow` lose their nulls, since any others are meant.
    """
    names = [n for n in ("messages", PARAMS_COLUMN) if isinstance(row.get(n), dict | list)]
    padded = set(map(id, _objects_in(from_arrow))) if names else set()

    def unpadded(value: Any) -> Any:
        if isinstance(value, dict):
            fields = _without_nulls(value) if id(value) in padded else value
            return {name: unpadded(field) for name, field in fields.items()}
        return list(map(unpadded, value)) if isinstance(value, list) else value

    return row | {name: unpadded(row[name]) for name in names}


def _objects_in(value: Row | list[Any]) -> Iterator[Row]:
    if isinstance(value, dict):
        yield value
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, dict | list):
            yield from _objects_in(item)


def _read_ids(given: Sequence[Any]) -> list[int]:
    ids = [token if type(token) is int else _plain(token) for token in given]
    if any(type(token) is not int for token in ids):
        raise InvalidInputError(f"a prompt that is a list must be token ids: {given!r:.60}")
    return ids


def _read_messages(given: Any) -> list[Row]:
    messages = _parse_json(given, "messages") if isinstance(given, str) else given
    if not (isinstance(messages, list) and messages) or not all(
        isinstance(message, Mapping) for message in messages
    ):
        raise InvalidInputError("messages must be a list of one or more objects with a role")
    return [_without_nulls(message) for message in messages]


def _parse_json(text: str, name: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise InvalidInputError(f"{name} is not valid JSON: {error}") from None


def _without_nulls(fields: Mapping[str, Any]) -> Row:
    """Arrow gives each object the fields of all the others in its column, as nulls."""
    return {name: value for name, value in fields.items() if value is not None}


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _list(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise InvalidInputError(f"{PARAMS_COLUMN} cannot hold {value!r:.60}")
    return value.tolist()


_as_json = json.JSONEncoder(default=_list).encode
