"""Reads prompts, in every accepted form, into checked int32 arrays."""

import operator
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from numbers import Number
from typing import Any, Protocol

import numpy as np

from ramet.api.errors import InvalidInputError
from ramet.api.messages import Ints
from ramet.text.tokenizer import check_unicode


class IdArray(Protocol):
    """A NumPy array or a torch tensor."""

    def tolist(self) -> Any: ...


TokenIds = Sequence[int] | IdArray
Prompt = str | TokenIds | Mapping[str, Any]
Prompts = Prompt | Iterable[Prompt]
Encode = Callable[[list[str]], list[list[int]]]

# Enough to fill many cores. The tokenizer's results take far more memory than the packed ids.
_TEXTS_AT_ONCE = 1024


def read_prompts(
    prompts: Prompts, encode: Encode, vocab_size: int, noun: str = "prompt"
) -> tuple[list[Ints], list[str | None]]:
    """Each prompt's ids, and its text if it was given as text."""
    items = [
        item if _needs_no_reading(item) else _text_or_list(item, f"{noun} {index}")
        for index, item in enumerate(_as_batch(prompts, noun))
    ]
    texts = [item if isinstance(item, str) else None for item in items]
    return pack_ids(items, encode, vocab_size, noun), texts


def pack_ids(items: Sequence[Any], encode: Encode, vocab_size: int, noun: str) -> list[Ints]:
    """Views of one array. A text or a list that is given several times is converted once."""
    keys = [item if isinstance(item, str) else id(item) for item in items]
    distinct = dict(zip(keys, items, strict=True))
    flat, ends = array("I"), [0]  # CPython fills unsigned arrays three times as fast as signed.
    for ids in _as_lists(list(distinct.values()), encode):
        try:
            flat.fromlist(ids)
        except (TypeError, OverflowError):
            break
        if not ids:
            break
        ends.append(len(flat))
    if len(ends) <= len(distinct) or np.frombuffer(flat, np.uint32).max(initial=0) >= vocab_size:
        for index, ids in enumerate(_as_lists(items, encode)):
            read_ids(ids, vocab_size, f"{noun} {index}")
    packed = np.frombuffer(flat, np.int32)
    views: list[Ints] = [packed[start:stop] for start, stop in pairwise(ends)]
    if len(views) == len(items):
        return views
    return list(map(dict(zip(distinct, views, strict=True)).__getitem__, keys))


def _as_lists(items: Sequence[Any], encode: Encode) -> Iterator[list[int]]:
    for first in range(0, len(items), _TEXTS_AT_ONCE):
        some = items[first : first + _TEXTS_AT_ONCE]
        if texts := [item for item in some if isinstance(item, str)]:
            encoded = iter(encode(texts))
            some = [next(encoded) if isinstance(item, str) else item for item in some]
        yield from some


def read_ids(ids: Any, vocab_size: int, name: str) -> list[int]:
    """One id at a time: for short lists, and to name the fault in a long one."""
    ids = _plain(ids)
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        raise InvalidInputError(f"{name} must be a list of token ids, not {ids!r:.60}")
    checked = []
    for token_id in ids:
        try:
            checked.append(operator.index(token_id))
        except TypeError:
            raise InvalidInputError(
                f"{name} holds {token_id!r:.60}, but token ids must be integers"
            ) from None
        if not 0 <= checked[-1] < vocab_size:
            raise InvalidInputError(
                f"{name} holds token id {token_id}, outside the vocabulary (0 to {vocab_size - 1})"
            )
    if not checked:
        raise InvalidInputError(f"{name} is empty")
    return checked


def check_not_table(given: Any, name: str) -> None:
    """Iterating over a data frame gives the names of its columns."""
    if hasattr(given, "columns"):
        raise InvalidInputError(f"{name} must be a list, not a table; give one of its columns")


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _as_batch(prompts: Any, noun: str) -> list[Any]:
    check_not_table(prompts, f"{noun}s")
    prompts = _plain(prompts)
    if isinstance(prompts, str | bytes | Mapping):
        return [prompts]
    if not isinstance(prompts, Iterable):
        raise InvalidInputError(f"{noun}s must be strings or lists of token ids, not {prompts!r}")
    items = list(prompts)
    return [items] if items and isinstance(_plain(items[0]), Number) else items


def _needs_no_reading(item: Any) -> bool:
    return type(item) is list or (type(item) is str and item.isascii() and item != "")


def _text_or_list(item: Any, name: str) -> Any:
    if isinstance(item, Mapping):
        if list(item) not in (["prompt"], ["prompt_token_ids"]):
            raise InvalidInputError(
                f"{name} must have one key, 'prompt' or 'prompt_token_ids', but has {list(item)}"
            )
        (item,) = item.values()
    item = _plain(item)
    if isinstance(item, str):
        if not item:
            raise InvalidInputError(f"{name} is empty")
        check_unicode(item, name)
        return item
    if isinstance(item, bytes) or not isinstance(item, Sequence):
        raise InvalidInputError(f"{name} must be a string or a list of token ids, not {item!r:.60}")
    return item if isinstance(item, list) else list(item)
