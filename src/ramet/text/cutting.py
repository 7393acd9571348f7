"""Cuts text to a number of tokens, between characters."""

import tokenizers

from ramet.text.escaping import MARKER


class MeasuredText:
    def __init__(self, escaped: str, encoding: tokenizers.Encoding) -> None:
        self._escaped = escaped
        self._encoding = encoding
        self.tokens = len(encoding)

    def cut(self, max_tokens: int) -> str:
        """The text of the first tokens, less any character that they hold only a part of."""
        end = None
        if self.tokens > max_tokens:
            _, kept_end = self._encoding.token_to_chars(max_tokens - 1)
            dropped_start, _ = self._encoding.token_to_chars(max_tokens)
            end = min(kept_end, dropped_start)
        return self._escaped[:end].replace(MARKER, "")
