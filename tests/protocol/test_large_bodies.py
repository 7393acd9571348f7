"""What a large body costs to refuse must not be many times its size."""

import pytest
from pydantic import ValidationError

from ramet.protocol.chat import ChatRequest
from ramet.protocol.limits import MAX_MESSAGES

HELLO = [{"role": "user", "content": "Hello"}]
NAMES = [f"x{number}" for number in range(1000)]


@pytest.mark.parametrize(
    "changes",
    [
        dict.fromkeys(NAMES, 1),
        {"messages": HELLO * (MAX_MESSAGES + 1)},
        {"metadata": dict.fromkeys(NAMES, 1), "n": 0},
        {"chat_template_kwargs": {"a": [float("inf")] * 1000}},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_many_faults_are_one_error(changes):
    with pytest.raises(ValidationError) as raised:
        ChatRequest.model_validate({"messages": HELLO} | changes)
    assert raised.value.error_count() == 1


@pytest.mark.parametrize(
    "changes", [{"allowed_token_ids": [-1] * 10_000}, {"logit_bias": dict.fromkeys(NAMES, 1)}]
)
def test_token_filters_stop_at_their_first_faults(changes):
    with pytest.raises(ValidationError) as raised:
        ChatRequest.model_validate({"messages": HELLO} | changes)
    assert raised.value.error_count() < len(NAMES) / 2


def test_token_filters_keep_every_token_once():
    biases = dict.fromkeys(map(str, range(1000)), 1)
    request = ChatRequest(messages=HELLO, allowed_token_ids=[7, 5] * 1000, logit_bias=biases)
    assert (request.allowed_token_ids, [*request.logit_bias]) == ([7, 5], [*range(1000)])
