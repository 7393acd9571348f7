"""Reasoning and tool calls are found the same way, however the text arrives."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ramet.protocol.turn_parser import FunctionCall, TurnParser

CALL = '<tool_call>\n{"name": "f", "arguments": {"a": "é"}}\n</tool_call>'
F = FunctionCall("f", '{"a": "é"}')
FRAGMENTS = ["<think>", "</think>", "<tool_call>", "</tool_call>", CALL, "<", "</t", '"', "\\"]
FRAGMENTS += [" ", "\n", "word", '{"name": "g"}']


def parse(pieces, thinking=False, reads_calls=True):
    parser = TurnParser(thinking, reads_calls)
    parts = [*(parser.add(piece, last=False) for piece in pieces), parser.add("", last=True)]
    calls = [call for part in parts for call in part.calls]
    return "".join(p.reasoning for p in parts), "".join(p.content for p in parts), calls


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" plain <b>text</b> \n", ("", " plain <b>text</b> \n", [])),
        ("\n<think>\nHmm.\n\nSo.\n</think>\n\nYes.", ("Hmm.\n\nSo.", "Yes.", [])),
        ("<think>\n\n</think>\n\nYes.", ("", "Yes.", [])),
        ("<think>cut off </thi", ("cut off </thi", "", [])),
        ("Write <think> and </think>.", ("", "Write <think> and </think>.", [])),
        (f"<think>{CALL}</think>", (CALL, "", [])),
        (f"Wait.\n{CALL}\n{CALL}\n", ("", "Wait.", [F, F])),
        (CALL.removesuffix("</tool_call>"), ("", "", [F])),
        ('<tool_call>{"name": "g"}</tool_call>', ("", "", [FunctionCall("g", "{}")])),
        (
            CALL.replace("é", r"\"</tool_call>"),
            ("", "", [FunctionCall("f", r'{"a": "\"</tool_call>"}')]),
        ),
    ],
)
def test_a_turn_is_split(text, expected):
    assert parse([text]) == parse(text) == expected


@pytest.mark.parametrize(
    "inside",
    [
        "nonsense",
        "[1]",
        '{"arguments": {}}',
        '{"name": "f", "arguments": 3}',
        '{"name": "f", "arguments": {"a": NaN}}',
        r'{"name": "\ud800"}',
        "[" * 5000,
    ],
    ids=range(7),
)
def test_a_malformed_call_stays_in_the_content(inside):
    text = f"See \n<tool_call>{inside}</tool_call> and"
    assert parse([text, CALL]) == ("", text, [F])


def test_the_prompt_may_open_the_reasoning_and_calls_may_be_off():
    assert parse([f"\nHmm.</think>{CALL}"], thinking=True, reads_calls=False) == ("Hmm.", CALL, [])


def test_ordinary_text_is_not_held_back():
    assert TurnParser(thinking=False, reads_calls=False).add("Hi <t ", False).content == "Hi <t "
    assert TurnParser(thinking=False, reads_calls=True).add("Hi <t", False).content == "Hi"


@settings(max_examples=500, deadline=None)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=10), st.booleans(), st.booleans())
def test_the_division_of_the_text_does_not_matter(fragments, thinking, reads_calls):
    text = "".join(fragments)
    whole = parse([text], thinking, reads_calls)
    assert parse(text, thinking, reads_calls) == parse(fragments, thinking, reads_calls) == whole
