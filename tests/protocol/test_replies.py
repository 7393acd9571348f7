"""Replies to steps that are made up, in orders that a real engine only sometimes produces."""

from types import SimpleNamespace

import numpy as np
import pytest

from ramet.api.errors import InvalidInputError
from ramet.api.messages import EngineLimits, Finish, Scores, StepOutput, Tokens
from ramet.front.collector import Collector
from ramet.front.intake import Intake
from ramet.protocol.chat import ChatRequest
from ramet.protocol.completions import CompletionRequest
from ramet.protocol.limits import MAX_TOKENIZE_CHARACTERS, RequestLimits
from ramet.protocol.served import ServedModel
from ramet.protocol.tokens import TokenizeRequest


@pytest.fixture(scope="module")
def served(smol_folder):
    intake = Intake(EngineLimits(50_000, 512, 512, 20, (2,)), smol_folder)
    template = "{# tools in <tool_call> #}{{ messages[0].content }}"
    door = SimpleNamespace(intake=intake, folder=smol_folder)
    return ServedModel(door, ("model",), RequestLimits(), template)


def begin(request, served):
    reply, collector = request.prepare(served, "id", stream=True), Collector()
    collector.add(reply.job)
    return reply, collector


def step(request_id, token_ids, finish=Finish.RUNNING):
    entry = np.array([[request_id], [len(token_ids)], [finish], [0]])
    logprobs = np.full(len(token_ids), -1, np.float32)
    return StepOutput(tokens=[Tokens(*entry, np.array(token_ids), logprobs, None)])


def test_an_echo_waits_for_the_sample_that_scores_the_prompt(served):
    request = CompletionRequest(prompt=[300, 301], n=2, echo=True, logprobs=0, stream=True)
    reply, collector = begin(request, served)
    collector.receive(step(1, [400], Finish.LENGTH))
    assert list(reply.chunks(reply.job.take_deltas())) == []

    score = np.array([-3.0], np.float32)
    collector.receive(
        StepOutput(Scores(np.array([0]), np.array([1]), score, score, None, np.array([0])))
    )
    collector.receive(step(0, [401]))
    choices = [chunk["choices"][0] for chunk in reply.chunks(reply.job.take_deltas())]
    assert [choice["index"] for choice in choices] == [0, 1]
    assert [choice["logprobs"]["token_logprobs"] for choice in choices] == [[None, -3, -1]] * 2


def test_tokens_that_are_not_text_have_names_of_their_own(served):
    reply, collector = begin(CompletionRequest(prompt="a", logprobs=0), served)
    (split,) = served.intake.tokenizer.encode(["🌱!"])
    collector.receive(step(0, [49_998, 49_999, *split], Finish.LENGTH))
    (choice,) = reply.whole()["choices"]
    tokens = choice["logprobs"]["tokens"]
    assert tokens[:2] == ["token_id:49998", "token_id:49999"] and len({*tokens}) == len(tokens)
    assert (choice["text"], choice["logprobs"]["text_offset"][-2:]) == ("🌱!", [0, 1])


@pytest.mark.parametrize(
    ("parallel", "finish", "names", "reason"),
    [
        (True, Finish.STOP, ["f", "g"], "tool_calls"),
        (False, Finish.STOP, ["f"], "tool_calls"),
        (True, Finish.LENGTH, ["f", "g"], "length"),
    ],
)
def test_several_calls(served, parallel, finish, names, reason):
    request = ChatRequest(
        messages=[{"role": "user", "content": "Go"}],
        tools=[{"type": "function", "function": {"name": "f"}}],
        parallel_tool_calls=parallel,
    )
    reply, collector = begin(request, served)
    text = '<tool_call>{"name": "f"}</tool_call>\n<tool_call>{"name": "g"}</tool_call>'
    collector.receive(step(0, [*served.intake.tokenizer.encode([text])[0], 2], finish))
    (choice,) = reply.whole()["choices"]
    calls = choice["message"]["tool_calls"]
    assert [call["function"]["name"] for call in calls] == names
    assert len({call["id"] for call in calls}) == len(names)
    assert (choice["message"]["content"], choice["finish_reason"]) == (None, reason)


def test_tokenize_takes_more_than_the_context_but_has_a_limit(served):
    assert TokenizeRequest(prompt="1" * 10_000).answer(served)["count"] == 10_000
    long = "1" * (MAX_TOKENIZE_CHARACTERS + 1)
    for body in ({"prompt": long}, {"messages": [{"role": "user", "content": long}]}):
        with pytest.raises(InvalidInputError, match="characters are above the limit"):
            TokenizeRequest(**body).answer(served)


def test_an_echo_waits_for_a_prompt_that_was_preempted_halfway(served):
    request = CompletionRequest(prompt=[300, 301, 302], echo=True, logprobs=0, stream=True)
    reply, collector = begin(request, served)
    score, chunks = np.array([-3.0], np.float32), []
    for place, token_ids in enumerate((np.array([], int), [400])):
        collector.receive(
            StepOutput(Scores(np.array([0]), np.array([1]), score, score, None, np.array([place])))
        )
        collector.receive(step(0, token_ids))
        chunks += reply.chunks(reply.job.take_deltas())
    (chunk,) = chunks
    assert chunk["choices"][0]["logprobs"]["token_logprobs"] == [None, -3, -3, -1]


def test_only_the_repeats_of_an_echo_are_limited(served):
    asked = {"echo": True, "logprobs": 20}
    begin(CompletionRequest(prompt=[[300] * 500] * 128, **asked), served)
    with pytest.raises(InvalidInputError, match="lower n or logprobs"):
        begin(CompletionRequest(prompt=[300] * 500, n=128, **asked), served)
