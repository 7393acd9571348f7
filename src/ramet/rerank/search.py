"""A query with its candidates, and the questions that are asked about them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ramet.api.errors import InvalidInputError
from ramet.front.prompts import check_not_table
from ramet.text.tokenizer import Tokenizer, check_unicode

_MOST_CHARACTERS_PER_TOKEN = 128
_NOT_LISTS = str | bytes | Mapping | set | frozenset  # Though they can be iterated.


@dataclass(slots=True)
class Search:
    name: str  # For errors.
    query: str
    documents: list[str]  # Our own list: `cut_documents` replaces its entries.
    measured: set[int] = field(default_factory=set)


class Question(NamedTuple):
    """What one prompt shows."""

    search: Search
    group: tuple[int, ...]

    @property
    def documents(self) -> list[str]:
        return [self.search.documents[index] for index in self.group]


def read_searches(queries: Any, documents: Any, max_tokens: int) -> list[Search]:
    """Drops text that lies far beyond `max_tokens`, which could take seconds to tokenise."""
    longest = _MOST_CHARACTERS_PER_TOKEN * max_tokens
    queries, lists = _as_list(queries, "queries"), _as_list(documents, "documents")
    if len(queries) != len(lists):
        raise InvalidInputError(f"got {len(lists)} lists of documents for {len(queries)} queries")
    searches = []
    for number, (query, given) in enumerate(zip(queries, lists, strict=True)):
        name = "the query" if len(queries) == 1 else f"query {number}"
        _check_text(query, name)
        if not query.strip():
            raise InvalidInputError(f"{name} is empty")
        texts = _as_list(given, f"the documents of {name}")
        for index, text in enumerate(texts):
            if not (type(text) is str and text.isascii()):
                _check_text(text, f"document {index} of {name}")
        searches.append(Search(name, query, [text[:longest] for text in texts]))
    return searches


def cut_documents(tokenizer: Tokenizer, questions: Sequence[Question], max_tokens: int) -> None:
    """Cuts each document when it is first shown, however often a sort comes back to it."""
    fresh = []
    for search, group in questions:
        fresh += [(search.documents, index) for index in group if index not in search.measured]
        search.measured.update(group)
    measured = tokenizer.measure([documents[index] for documents, index in fresh])
    for (documents, index), text in zip(fresh, measured, strict=True):
        documents[index] = text.cut(max_tokens)


def _as_list(given: Any, name: str) -> list[Any]:
    check_not_table(given, name)
    if isinstance(given, _NOT_LISTS) or not isinstance(given, Iterable):
        raise InvalidInputError(f"{name} must be a list, not {given!r:.60}")
    return list(given)


def _check_text(text: Any, name: str) -> None:
    if not isinstance(text, str):
        raise InvalidInputError(f"{name} must be a string, not {text!r:.60}")
    check_unicode(text, name)
