"""Splits an assistant's turn into reasoning, content and tool calls, as its text arrives.

The format is that of Hermes and Qwen:

    <think>reasoning</think> content <tool_call>{"name": ..., "arguments": {...}}</tool_call>
"""

import json
from dataclasses import dataclass, field

from ramet.text.stops import partial_match_start

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"


@dataclass(frozen=True, slots=True)
class FunctionCall:
    name: str
    arguments: str  # A JSON object.


@dataclass(slots=True)
class TurnParts:
    reasoning: str = ""
    content: str = ""
    calls: list[FunctionCall] = field(default_factory=list)


class TurnParser:
    """The result does not depend on how the text is divided.

    White space next to a tag is dropped. A call that is not well formed stays in the content.
    """

    def __init__(self, thinking: bool, reads_calls: bool) -> None:
        """`thinking` says that the prompt has opened the reasoning already."""
        self._read = self._read_reasoning if thinking else self._read_opening
        self._reads_calls = reads_calls
        self._held = ""
        self._searched = 0  # The open call's end does not begin in so many held characters.
        self._after_tag = thinking

    def add(self, text: str, last: bool) -> TurnParts:
        """The parts that have become certain."""
        self._held += text
        parts = TurnParts()
        while self._read(parts, last):
            pass
        return parts

    # Each reader consumes what it can of the held text, and returns whether to read again.

    def _read_opening(self, parts: TurnParts, last: bool) -> bool:
        text = self._held.lstrip()
        if text.startswith(THINK):
            self._held, self._after_tag = text.removeprefix(THINK), True
            self._read = self._read_reasoning
        elif last or not THINK.startswith(text):
            self._read = self._read_content
        else:
            return False
        return True

    def _read_reasoning(self, parts: TurnParts, last: bool) -> bool:
        text, found = self._take_before(END_THINK, last)
        parts.reasoning += text
        if found:
            self._held, self._after_tag = self._held.lstrip().removeprefix(END_THINK), True
            self._read = self._read_content
        return found

    def _read_content(self, parts: TurnParts, last: bool) -> bool:
        text, found = self._take_before(CALL if self._reads_calls else None, last)
        parts.content += text
        if found:
            self._read = self._read_call
        return found

    def _read_call(self, parts: TurnParts, last: bool) -> bool:
        start = self._held.index(CALL) + len(CALL)
        end = self._held.find(END_CALL, max(start, self._searched))
        while end >= 0 and _ends_inside_string(self._held[start:end]):
            end = self._held.find(END_CALL, end + 1)
        if end < 0 and not last:
            self._searched = len(self._held) - len(END_CALL) + 1
            return False
        end = len(self._held) if end < 0 else end
        if call := _parse_call(self._held[start:end]):
            parts.calls.append(call)
        else:
            parts.content += self._held[: end + len(END_CALL)]
        self._held, self._after_tag = self._held[end + len(END_CALL) :], call is not None
        self._read, self._searched = self._read_content, 0
        return True

    def _take_before(self, tag: str | None, last: bool) -> tuple[str, bool]:
        """The text that is certain to precede `tag` and its white space, and whether it came."""
        held = self._held.lstrip() if self._after_tag else self._held
        found = tag is not None and tag in held
        if tag is None or (last and not found):
            text = held
        else:
            text = held[: held.index(tag) if found else partial_match_start(held, tag)].rstrip()
        self._held = held[len(text) :]
        self._after_tag = self._after_tag and not text
        return text, found


def _ends_inside_string(text: str) -> bool:
    return text.replace("\\\\", "").replace('\\"', "").count('"') % 2 == 1


def _parse_call(text: str) -> FunctionCall | None:
    try:
        call = json.loads(text, strict=False)
        name, arguments = call["name"], call.get("arguments", {})
        if not (name and isinstance(name, str) and isinstance(arguments, dict)):
            return None
        written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        (name + written).encode()  # An escape can spell a lone surrogate.
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    return FunctionCall(name, written)
