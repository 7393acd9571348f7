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
            last_kept = self._encoding.token_to_chars(max_tokens - 1)
            first_dropped = self._encoding.token_to_chars(max_tokens)
            assert last_kept and first_dropped  # None only for a token that is not in the text.
            end = min(last_kept[1], first_dropped[0])
        return self._escaped[:end].replace(MARKER, "")
