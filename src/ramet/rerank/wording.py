"""Each method's default prompt. What prompts share comes first, so that it is computed once."""

import string
from collections.abc import Collection
from dataclasses import dataclass

DOCUMENT_TEMPLATE = "[{label}] {document}"


@dataclass(frozen=True, slots=True)
class Wording:
    instruction: str
    template: str
    required: tuple[str, ...]  # The placeholders that a template of the user's must have too.
    optional: tuple[str, ...] = ()
    reply_start: str = ""
    cue: str = "\nAnswer:"  # Ends the default template where no chat template opens the reply.


def _list_wording(instruction: str, request: str) -> Wording:
    template = "{instruction}\n\nQuery: {query}\n\n{documents}\n\nQuery: {query}\n\n" + request
    return Wording(instruction, template, ("query", "documents"), ("count",), "[", "\nAnswer: ")


_ONE_DOCUMENT = "{instruction}\n\nQuery: {query}\n\nDocument: {document}\n\n"
_ORDER = "Order the documents by how relevant they are to the search query."

WORDINGS = {
    "yes_no": Wording(
        "Judge whether the document is relevant to the search query.",
        _ONE_DOCUMENT + "Is the document relevant to the query? Answer Yes or No.",
        ("query", "document"),
    ),
    "rating": Wording(
        "Rate how relevant the document is to the search query.",
        _ONE_DOCUMENT + "Answer with one number, from 0 (unrelated) to {max_rating} (perfect).",
        ("query", "document"),
        ("max_rating",),
        cue="\nRating:\n",  # Many vocabularies have no token for a space and a digit.
    ),
    "query_likelihood": Wording(
        "Write a question that this passage answers.",
        "Passage: {document}\n\n{instruction}",
        ("document",),
        cue="\nQuestion:",
    ),
    "pairwise": Wording(
        "Judge which of two documents is more relevant to the search query.",
        "{instruction}\n\nQuery: {query}\n\nDocument A: {document_a}\n\nDocument B: {document_b}"
        "\n\nIs document A more relevant to the query than document B? Answer Yes or No.",
        ("query", "document_a", "document_b"),
    ),
    "setwise": _list_wording(
        "Pick the document that is most relevant to the search query.",
        "Which of the {count} documents is the most relevant? Answer with its letter in brackets.",
    ),
    "first": _list_wording(
        _ORDER,
        "List the letters of all {count} documents, most relevant first, in the form [] > [].",
    ),
    "listwise": _list_wording(
        _ORDER,
        "List the numbers of all {count} documents, most relevant first, in the form [] > []. "
        "Write nothing else.",
    ),
}


def check_template(
    setting: str, template: str, required: Collection[str], optional: Collection[str] = ()
) -> None:
    """Placeholders are bare names, so filling a template can only ever insert text."""
    hint = "write a literal brace as {{ or }}"
    try:
        fields = [field[1:] for field in string.Formatter().parse(template) if field[1] is not None]
    except ValueError as error:
        raise ValueError(f"{setting}: {error}; {hint}") from None
    known = [*required, *optional]
    for name, format_spec, conversion in fields:
        if name not in known or format_spec or conversion:
            listed = ", ".join(f"{{{name}}}" for name in known)
            raise ValueError(f"{setting} takes only the bare {listed}, but has {name!r}; {hint}")
    for name in required:
        if name not in (field[0] for field in fields):
            raise ValueError(f"{setting} must hold {{{name}}}")


def placeholders(template: str) -> list[str]:
    return [name for _, name, _, _ in string.Formatter().parse(template) if name]


def as_literal(text: str) -> str:
    """A template that gives `text`."""
    return text.replace("{", "{{").replace("}", "}}")
