"""Generated token ids to text, which is the same however the ids are divided among calls.

Each token stands for fixed bytes, and an incremental UTF-8 decoder does the rest. The tokenizers
library's `DecodeStream` fails when an invalid byte token follows valid ones, which sampling can
produce, and is quadratic in a run of tokens that add no whole character.
"""

import codecs
import re
from collections.abc import Sequence

import tokenizers

from ramet.text.stops import StopFinder

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> str:
    """Each byte's character. Printable bytes are themselves, and the others count from U+0100."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    others = (character for character in alphabet if ord(character) >= 256)
    return "".join(chr(byte) if chr(byte) in alphabet else next(others) for byte in range(256))


class TokenBytes(dict[int, bytes]):
    """The bytes that each token id adds in the middle of a text, worked out on first use."""

    def __init__(self, backend: tokenizers.Tokenizer, skip_special_tokens: bool) -> None:
        self._decode = backend.decoder.decode if backend.decoder else " ".join
        self._id_to_token = backend.id_to_token
        alphabet = _byte_level_alphabet() if self._decode(["\u0100"]) == "\0" else ""
        self._alphabet = {ord(character): byte for byte, character in enumerate(alphabet)}
        self._has_byte_tokens = self._decode(["<0x41>"]) == "A"
        if skip_special_tokens:
            added = backend.get_added_tokens_decoder()
            self.update((token_id, b"") for token_id, token in added.items() if token.special)

    def text(self, token_ids: Sequence[int]) -> str:
        """Of a whole sample."""
        return b"".join(map(self.__getitem__, token_ids)).decode(errors="replace")

    def __missing__(self, token_id: int) -> bytes:
        self[token_id] = spelled = self._spell(self._id_to_token(token_id))
        return spelled

    def _spell(self, token: str | None) -> bytes:
        if token is None:  # Models pad their vocabulary beyond the tokenizer's.
            return b""
        try:
            return codecs.charmap_encode(token, "strict", self._alphabet)[0]
        except UnicodeEncodeError:  # An added token need not be written in the alphabet.
            return self._spell_as_text(token)

    def _spell_as_text(self, token: str) -> bytes:
        if self._has_byte_tokens and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        # After another token, because SentencePiece drops the first one's leading space.
        return self._decode(["a", token])[1:].encode()


class Detokenizer:
    """One sample's text, up to its first stop string."""

    __slots__ = ("_partial", "_stops", "_token_bytes", "_unstoppable", "stop_string")

    def __init__(self, token_bytes: TokenBytes, stops: StopFinder | None, min_tokens: int) -> None:
        self._token_bytes = token_bytes
        self._partial = b""  # The first bytes of a character.
        self._stops = stops
        self._unstoppable = min_tokens
        self.stop_string: str | None = None

    def add(self, token_ids: Sequence[int]) -> tuple[str, int]:
        """The text that is now certain, and the tokens used: all, or up to a stop string's end."""
        spellings = map(self._token_bytes.__getitem__, token_ids)
        if self._stops is None:
            return self._decode(b"".join(spellings)), len(token_ids)
        pieces = []
        for spelled in spellings:
            self._unstoppable -= 1
            pieces.append(self._stops.add(self._decode(spelled), self._unstoppable < 0))
            if self._stops.found is not None:
                self.stop_string = self._stops.found
                break
        return "".join(pieces), len(pieces)

    def flush(self) -> str:
        """The text that was held back, once the sample has ended."""
        if self.stop_string is not None:
            return ""
        held = self._stops.held if self._stops else ""
        return held + self._partial.decode(errors="replace") if self._partial else held

    def _decode(self, spelled: bytes) -> str:
        """As an `IncrementalDecoder` does, whose layers of Python cost more than the decoding."""
        spelled = self._partial + spelled
        text, used = codecs.utf_8_decode(spelled, "replace", False)
        self._partial = spelled[used:]
        return text
