"""/v1/completions and the routes around it, through OpenAI's own client."""

import openai
import pytest
from openai.types import Completion

from ramet import SamplingParams
from support.models import Reference

PROMPTS = ["A ramet is", "Ünïcödé: 日本語 🌱 and more"]
LOGPROB_FIELDS = ("tokens", "text_offset", "token_logprobs", "top_logprobs")


def close(expected):
    return pytest.approx(expected, abs=1e-4)


def test_choices_are_the_engines_in_prompt_order(client, llm):
    settings = {"n": 3, "seed": 5, "max_tokens": 9, "temperature": 0.8, "logprobs": 2}
    reply = client.completions.create(model="tiny", prompt=PROMPTS, **settings)
    Completion.model_validate(reply.to_dict())
    results = llm.generate(PROMPTS, SamplingParams(**settings))
    outputs = [output for result in results for output in result.outputs]

    assert [(c.index, c.text) for c in reply.choices] == [*enumerate(o.text for o in outputs)]
    assert len({choice.text for choice in reply.choices}) == 6  # The model's top_k=1 is for chat.
    for choice, output in zip(reply.choices, outputs, strict=True):
        found = choice.logprobs
        assert choice.finish_reason == "length"
        assert found.token_logprobs == close(output.token_logprobs)
        for token, top, expected in zip(
            found.tokens, found.top_logprobs, output.top_logprobs, strict=True
        ):
            assert token in top and list(top.values())[:2] == close(list(expected.values()))
    prompt_tokens = sum(len(result.prompt_token_ids) for result in results)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (prompt_tokens, 54)
    assert reply.id == f"cmpl-{reply._request_id}"


def test_every_form_of_prompt_gives_the_same(client, llm):
    ids = llm.get_tokenizer().encode(PROMPTS[0])
    replies = [
        client.completions.create(model="org/alias", prompt=prompt, temperature=0, echo=True)
        for prompt in (PROMPTS[0], PROMPTS[:1], ids, [ids])
    ]
    (text,) = {choice.text for reply in replies for choice in reply.choices}
    assert text.startswith(PROMPTS[0]) and replies[0].usage.completion_tokens == 16


@pytest.mark.parametrize("echo", [False, True])
def test_a_stream_adds_up_to_the_whole(client, echo):
    asked = {"model": "tiny", "prompt": PROMPTS, "n": 2, "seed": 1, "logprobs": 1, "echo": echo}
    asked |= {"max_tokens": 30, "stop": ["ing", "zz"]}
    whole = client.completions.create(**asked)
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = client.completions.create(**asked, stream=True, stream_options=options)

    assert chunks[0].usage.total_tokens < last.usage.total_tokens and chunks[-1].usage == last.usage
    assert "stop" in {choice.finish_reason for choice in whole.choices}
    assert last.choices == [] and last.usage.total_tokens == whole.usage.total_tokens
    for choice in whole.choices:
        parts = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        reasons = [part.finish_reason for part in parts]
        assert reasons == [None] * (len(parts) - 1) + [choice.finish_reason]
        tokens, offsets, logprobs, top = (
            [value for part in parts for value in getattr(part.logprobs, name)]
            for name in LOGPROB_FIELDS
        )
        assert (tokens, offsets) == (choice.logprobs.tokens, choice.logprobs.text_offset)
        assert logprobs == close(choice.logprobs.token_logprobs) and len(top) == len(tokens)


def test_echo_scores_the_prompt_as_transformers_does(client, llm, chat_folder):
    prompt = PROMPTS[1]
    reply = client.completions.create(
        model="tiny", prompt=prompt, echo=True, logprobs=0, max_tokens=0
    )
    (choice,) = reply.choices
    expected = Reference(chat_folder).logprobs_of(llm.get_tokenizer().encode(prompt))
    assert choice.logprobs.token_logprobs == close([None, *expected])
    assert (choice.text, reply.usage.completion_tokens) == (prompt, 0)
    placed = list(zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True))
    assert any(token.startswith("bytes:\\x") for token, _ in placed)
    assert all(prompt.startswith(t, at) for t, at in placed if not t.startswith("bytes:"))


def test_a_salt_keeps_cached_prefixes_apart(client):
    def cached(salt):
        reply = client.completions.create(
            model="tiny", prompt=[*range(7100, 7140)], extra_body={"cache_salt": salt}
        )
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached(salt) for salt in ("a", "a", "b", None, "b")] == [0, 39, 0, 0, 39]


def test_models_are_listed_and_others_are_not_found(client):
    assert [model.id for model in client.models.list()] == ["tiny", "org/alias"]
    assert client.models.retrieve("org/alias").max_model_len == 512
    with pytest.raises(openai.NotFoundError, match="ask for 'tiny'") as raised:
        client.completions.create(model="gpt", prompt="a")
    assert (raised.value.code, raised.value.param) == ("model_not_found", "model")


def test_tokenize_and_detokenize(server, llm):
    reply = server.post("/tokenize", model="tiny", prompt=PROMPTS[1]).json()
    assert reply["tokens"] == llm.get_tokenizer().encode(PROMPTS[1])
    assert (reply["count"], reply["max_model_len"]) == (len(reply["tokens"]), 512)
    assert server.post("/detokenize", tokens=reply["tokens"]).json() == {"prompt": PROMPTS[1]}
