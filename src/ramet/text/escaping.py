"""Keeps control tokens that are typed in untrusted text from becoming control tokens.

A marker inside a control token's spelling hides it from the tokenizer's search for added tokens.
A copy of the tokenizer deletes the markers just after that search. So escaped text can pass
through any template, and the result is tokenised in one piece, with no seams.
"""

import json
import re
from collections import defaultdict
from functools import cached_property

import tokenizers

MARKER = "\ufdd0\ufdd1"  # Noncharacters, which Unicode reserves for a program's own use.

# `<think>` and `<tool_call>` steer a model without being marked special. Other such added tokens
# (words, runs of spaces) are ordinary vocabulary.
_MARKUP = re.compile(r"<.+>|\[.+\]")


class Escaper:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        controls = [
            token
            for token in backend.get_added_tokens_decoder().values()
            if token.special or _MARKUP.fullmatch(token.content)
        ]
        self._controls = {token.content for token in controls}
        # The marker is escaped too, so that text which holds one keeps it.
        spellings = self._controls | {MARKER}
        self._opening = _first_character_pattern(spellings)
        self._beginnings = tuple({s[:size] for s in spellings for size in range(1, len(s))})
        self._last_characters = {beginning[-1] for beginning in self._beginnings}
        self._normalizer = backend.normalizer if any(t.normalized for t in controls) else None

    def escape(self, text: str) -> str:
        escaped = self._opening.sub(rf"\g<0>{MARKER}", text)
        if self._ends_inside_control(text) or self._normalizes_to_control(text):
            return escaped + MARKER
        return escaped

    def _ends_inside_control(self, text: str) -> bool:
        """Whatever is placed next could complete it."""
        return text[-1:] in self._last_characters and text.endswith(self._beginnings)

    def _normalizes_to_control(self, text: str) -> bool:
        """As full-width brackets do. A marker anywhere selects `reader`, which is not fooled."""
        if self._normalizer is None:
            return False
        return self._opening.search(self._normalizer.normalize_str(text)) is not None

    @cached_property
    def reader(self) -> tokenizers.Tokenizer:
        """The tokenizer for text with markers. Built on first use: most text has none."""
        spec = json.loads(self._backend.to_str())
        unmark = {"type": "Replace", "pattern": {"String": MARKER}, "content": ""}
        steps = [unmark, spec["normalizer"]] if spec["normalizer"] else [unmark]
        spec["normalizer"] = {"type": "Sequence", "normalizers": steps}
        for token in spec["added_tokens"]:
            if token["content"] in self._controls:
                token["normalized"] = False  # Search for it while the markers are still there.

        # A SentencePiece vocabulary holds its control tokens, and could spell them from text.
        model = spec["model"]
        if model["type"] == "BPE":
            model["merges"] = [m for m in model["merges"] if "".join(m) not in self._controls]
        elif model["type"] == "Unigram":
            model["vocab"] = [(p, -1e9 if p in self._controls else s) for p, s in model["vocab"]]
        return tokenizers.Tokenizer.from_str(json.dumps(spec))


def _first_character_pattern(spellings: set[str]) -> re.Pattern[str]:
    """Matches the first character of each spelling, so that overlapping ones are all found."""
    rests = defaultdict(list)
    for spelling in spellings:
        rests[re.escape(spelling[0])].append(re.escape(spelling[1:]))
    return re.compile("|".join(f"{first}(?={'|'.join(rest)})" for first, rest in rests.items()))
