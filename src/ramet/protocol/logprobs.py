"""Log-probabilities in the two shapes that OpenAI has for them."""

import codecs
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, repeat
from typing import Any

from ramet.api.results import CompletionOutput
from ramet.text.detokenizer import TokenBytes


def name_by_id(token_id: int) -> str:
    return f"token_id:{token_id}"


def fields_by_id(token_id: int) -> dict[str, Any]:
    return {"token": name_by_id(token_id), "token_id": token_id}


class TokenNames(dict[int, str]):
    """Names are keys in `top_logprobs`, so tokens that are not whole text must not share one."""

    def __init__(self, token_bytes: TokenBytes) -> None:
        self.bytes = token_bytes

    def __missing__(self, token_id: int) -> str:
        spelled = self.bytes[token_id]
        try:
            name = spelled.decode() or name_by_id(token_id)
        except UnicodeDecodeError:
            name = "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)
        self[token_id] = name
        return name

    def for_chat(self, token_id: int) -> dict[str, Any]:
        return {"token": self[token_id], "bytes": [*self.bytes[token_id]]}


class TokenIdNames(TokenNames):
    def __missing__(self, token_id: int) -> str:
        return name_by_id(token_id)


class TextOffsets:
    """Where each token begins in a text that grows, in characters."""

    def __init__(self, token_bytes: TokenBytes, start: int = 0) -> None:
        self._spell = token_bytes.__getitem__
        self._decode = codecs.getincrementaldecoder("utf-8")(errors="replace").decode
        self.end = start

    def add(self, token_ids: Sequence[int], names: Sequence[str], text: str) -> list[int]:
        """`text` is what the tokens add. Mostly their names spell it, which saves decoding."""
        spelled_out = "".join(names) == text
        pieces = names if spelled_out else map(self._decode, map(self._spell, token_ids))
        *offsets, self.end = accumulate(map(len, pieces), initial=self.end)
        return offsets


def completion_logprobs(
    names: TokenNames,
    token_ids: Sequence[int],
    logprobs: Sequence[float | None],
    alternatives: Sequence[Any] | None,
    offsets: TextOffsets,
    text: str,
) -> dict[str, list[Any]]:
    """`alternatives` come from a `MapWriter`. Without any, each position lists its own token."""
    tokens = list(map(names.__getitem__, token_ids))
    top = alternatives or [
        None if logprob is None else {token: logprob}
        for token, logprob in zip(tokens, logprobs, strict=True)
    ]
    return {
        "tokens": tokens,
        "token_logprobs": list(logprobs),
        "top_logprobs": list(top),
        "text_offset": offsets.add(token_ids, tokens, text),
    }


def chat_logprobs(names: TokenNames, output: CompletionOutput) -> dict[str, Any] | None:
    found = logprob_content(output, names.for_chat)
    return found and found | {"refusal": None}


def logprob_content(
    output: CompletionOutput, fields: Callable[[int], dict[str, Any]]
) -> dict[str, Any] | None:
    """`fields` describes a token. The output's alternatives come from a `ListWriter`."""
    if output.token_logprobs is None:
        return None
    tops: Iterable[Any] = output.top_logprobs or repeat([])
    each = zip(output.token_ids, output.token_logprobs, tops, strict=False)
    return {"content": [{**fields(t), "logprob": own, "top_logprobs": top} for t, own, top in each]}
