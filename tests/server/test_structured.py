"""Structured output, forced tool calls and horizons, through OpenAI's own client."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

ASKED = {"model": "tiny", "messages": [{"role": "user", "content": "Is it raining?"}]}
RANDOM = {"top_k": 0}
ODD_NAME = 'a"\\ é😀\nstart: /.*/ </tool_call>'
CITY = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"city": {"enum": ["Paris", "Oslo"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY, "strict": True}},
    {"type": "function", "function": {"name": ODD_NAME}},
]


class Forecast(pydantic.BaseModel):
    sky: Literal["clear", "grey"]
    rain: bool


def named(name):
    return {"type": "function", "function": {"name": name}}


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def one_tool(parameters):
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    return {"tools": [tool], "tool_choice": "required"}


@pytest.mark.parametrize("thinking", [False, True])
def test_the_client_parses_a_schemas_output_whole_and_streamed(client, thinking):
    extra = {"chat_template_kwargs": {"enable_thinking": thinking}}
    asked = ASKED | {"response_format": Forecast, "extra_body": extra}
    parsed = client.chat.completions.parse(**asked).choices[0].message.parsed
    with client.chat.completions.stream(**asked) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == parsed
    assert isinstance(parsed, Forecast)


def test_json_object(client, llm):
    tokens = llm.get_tokenizer().convert_tokens_to_ids(["[", "{", "}"])
    biases = dict(zip(tokens, [90, 60, 30], strict=True))  # It would rather write an array.
    asked = ASKED | {"response_format": {"type": "json_object"}, "logit_bias": biases}
    (choice,) = client.chat.completions.create(**asked, max_tokens=60).choices
    assert isinstance(json.loads(choice.message.content), dict)


@pytest.mark.parametrize(
    ("extra", "pattern"),
    [
        ({"structured_outputs": {"regex": r" [a-c]{3}-[0-9]", "json": None}}, r" [a-c]{3}-[0-9]"),
        ({"structured_outputs": {"choice": ["yes", "no"], "json_object": False}}, "yes|no"),
        ({"structured_outputs": {"grammar": 'start: "a" ("b" | "c")'}}, "a[bc]"),
        ({"structured_outputs": {"json": json.dumps(CITY)}}, '{"city": "(Paris|Oslo)"}'),
        ({"response_format": schema_format(CITY)}, '{"city": "(Paris|Oslo)"}'),
    ],
)
def test_both_routes_hold_to_a_format(client, extra, pattern):
    asked = {"n": 3, "seed": 0, "max_tokens": 40, "extra_body": RANDOM | extra}
    completed = client.completions.create(model="tiny", prompt="a", **asked).choices
    chatted = client.chat.completions.create(**ASKED, **asked).choices
    texts = [choice.text for choice in completed] + [choice.message.content for choice in chatted]
    assert all(re.fullmatch(pattern, text) for text in texts), texts
    assert {choice.finish_reason for choice in completed + chatted} == {"stop"}


@pytest.mark.parametrize("parallel", [False, True])
def test_a_required_call_names_a_tool_and_fits_its_schema(client, parallel):
    asked = ASKED | {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": parallel}
    calls = []
    for choice in client.chat.completions.create(
        **asked, n=12, seed=0, temperature=1000, extra_body=RANDOM
    ).choices:
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        calls += [call.function for call in choice.message.tool_calls]
    assert (len(calls) > 12) == parallel
    assert {call.name for call in calls} == {"weather", ODD_NAME}
    for call in calls:
        jsonschema.validate(
            json.loads(call.arguments), CITY if call.name == "weather" else {"const": {}}
        )


def test_a_forced_call_invents_no_arguments(client):
    function = {"name": "now", "parameters": {"type": "object", "properties": {}}}
    reply = client.chat.completions.create(
        **ASKED, tools=[{"type": "function", "function": function}], tool_choice=named("now"),
        n=8, seed=0, temperature=1000, max_tokens=80, extra_body=RANDOM,
    )  # fmt: skip
    assert {choice.message.tool_calls[0].function.arguments for choice in reply.choices} == {"{}"}


@pytest.mark.parametrize("name", ["weather", ODD_NAME])
def test_a_named_call_is_streamed(client, name):
    strict = [{**tool, "function": tool["function"] | {"strict": True}} for tool in TOOLS]
    with client.chat.completions.stream(**ASKED, tools=strict, tool_choice=named(name)) as stream:
        (choice,) = stream.get_final_completion().choices
    assert [call.function.name for call in choice.message.tool_calls] == [name]
    assert choice.finish_reason == "tool_calls" and not choice.message.content


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({"response_format": schema_format({"type": "colour"})}, "colour"),
        ({"response_format": schema_format({"$ref": "#/nothing"})}, "nothing"),
        ({"response_format": schema_format({"type": "array", "uniqueItems": True})}, "uniqueItems"),
        ({"response_format": schema_format({"enum": [0] * 70_000})}, "at most 200000"),
        ({"response_format": {"type": "json_schema"}}, "go together"),
        ({"structured_outputs": {"regex": "("}}, "regex"),
        ({"structured_outputs": {"json": "{"}}, "structured_outputs"),
        ({"structured_outputs": {"regex": r"[^\s\S]"}}, "allows no token"),
        ({"structured_outputs": {"grammar": "start: <nothing>"}}, "allows no token"),
        ({"structured_outputs": {"grammar": "start: @output"}}, "structured_outputs"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "exactly one"),
        ({"structured_outputs": {"regex": "a", "whitespace_pattern": " "}}, "not supported"),
        ({"structured_outputs": {"regex": "a"}, "ignore_eos": True}, "cannot go with"),
        ({"structured_outputs": {"regex": "a"}, "response_format": schema_format({})}, "either"),
        ({"tools": TOOLS[1:], "response_format": schema_format({})}, "need tool_choice=none"),
        ({"tools": TOOLS, "tool_choice": named("other")}, "not in tools"),
        (one_tool({"type": "string"}), "must be an object"),
        (one_tool({"properties": {"a": {"type": "colour"}}}), "colour"),
    ],
)
def test_a_bad_format_fails_only_its_own_request(client, extra, cause):
    with ThreadPoolExecutor(1) as threads:
        other = threads.submit(client.chat.completions.parse, **ASKED, response_format=Forecast)
        with pytest.raises(openai.BadRequestError, match=cause):
            client.chat.completions.create(**ASKED, max_tokens=8, extra_body=extra)
        assert other.result().choices[0].message.parsed


def test_a_horizon_changes_the_metrics_and_not_the_text(client, server):
    def run(horizon):
        before = server.wait_idle()
        asked = {"max_tokens": 30, "temperature": 0, "extra_body": {"speculation_horizon": horizon}}
        texts = (
            client.completions.create(model="tiny", prompt="Horizons", **asked).choices[0].text,
            client.chat.completions.create(**ASKED, **asked).choices[0].message.content,
        )
        after = server.wait_idle()
        names = ("draft_tokens_total", "accepted_tokens_total")
        return texts, *(after[name] - before[name] for name in names)

    plain, drafted, accepted = run(0)
    assert drafted == accepted == 0
    texts, drafted, accepted = run(4)
    assert texts == plain and 30 < accepted <= drafted
