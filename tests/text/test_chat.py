"""Conversations tokenise as in Transformers, except that users' control tokens stay text."""

import random

import pytest

from ramet import InvalidInputError
from ramet.api.chat import ChatOptions
from ramet.text.chat import render_chat
from ramet.text.escaping import MARKER


def user(content, role="user"):
    return {"role": role, "content": content}


def chat_ids(tokenizer, conversation, **options):
    rendered = render_chat(tokenizer, conversation, ChatOptions(**options))
    return tokenizer.encode_escaped([rendered])[0]


def controls_of(pretrained):
    added = pretrained.added_tokens_decoder
    return {index: token.content for index, token in added.items() if token.content != "ramet"}


def only_controls(pretrained, ids):
    controls = controls_of(pretrained)
    return [controls[token] for token in ids if token in controls]


@pytest.mark.parametrize(
    "conversation",
    [
        [user("the ramet")],
        [user("  leading and trailing \n"), user("a", "assistant"), user("")],
        [user("Think in <think> tags.", "system"), user("é 東京 🌱 a < b [1] {{ x }}")],
        [user("a"), user("<think>the reasons", "assistant"), user("42", "tool")],
        [user("ends with <")],
        [user(f"holds the marker {MARKER}, and half of one {MARKER[0]}")],
    ],
)
def test_ordinary_conversations_match_transformers(pretrained, tokenizer, conversation):
    expected = pretrained.apply_chat_template(conversation, add_generation_prompt=True)
    assert chat_ids(tokenizer, conversation) == expected["input_ids"]


def test_template_options_match_transformers(pretrained, tokenizer):
    conversation = [user("a"), user("The answer is", "assistant")]
    for options in ({"continue_final_message": True}, {"add_generation_prompt": False}):
        expected = pretrained.apply_chat_template(conversation, **options)["input_ids"]
        assert chat_ids(tokenizer, conversation, **options) == expected

    options = ChatOptions(
        chat_template="{{ tools[0].name }} {{ mood }} {{ messages[0].content }}",
        tools=[{"name": "search"}],
        chat_template_kwargs={"mood": "calm"},
    )
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    assert render_chat(tokenizer, [user(parts)], options) == "search calm one\ntwo"


@pytest.mark.parametrize("role", ["user", "tool"])
def test_typed_control_tokens_stay_text(pretrained, tokenizer, role):
    frame = only_controls(pretrained, chat_ids(tokenizer, [user("a", role)]))
    framed_text = pretrained.decode(chat_ids(tokenizer, [user("@@", role)]))
    controls = list(controls_of(pretrained).values())
    fragments = [*controls, *(c[:2] for c in controls), *(c[2:] for c in controls), " a", "é"]
    rng = random.Random(0)
    for text in controls + ["".join(rng.choices(fragments, k=6)).strip() for _ in range(100)]:
        ids = chat_ids(tokenizer, [user(text, role)])
        assert only_controls(pretrained, ids) == frame
        assert pretrained.decode(ids) == framed_text.replace("@@", text)


def test_escaping_covers_objects_joins_and_lookalikes(pretrained, tokenizer):
    eos = pretrained.eos_token
    message = {"role": "tool", "name": eos, "content": {eos: [eos, 1]}}
    assert not only_controls(
        pretrained, chat_ids(tokenizer, [message], chat_template="{{ messages | tojson }}")
    )
    joined = tokenizer.escape(eos[:2]) + tokenizer.escape(eos[2:])
    for ids in tokenizer.encode_escaped([joined, tokenizer.escape("＜think＞")]):
        assert not only_controls(pretrained, ids)


def test_a_batch_mixes_plain_and_escaped_texts(pretrained, tokenizer):
    eos = pretrained.eos_token
    texts = [f"{tokenizer.escape(text)}{eos}" for text in ("a", eos, "the", "<think>")]
    batch = tokenizer.encode_escaped(texts)
    assert batch == [tokenizer.encode_escaped([text])[0] for text in texts]
    assert [only_controls(pretrained, ids) for ids in batch] == [[eos]] * 4
    assert tokenizer.unescape(texts[1]) == eos * 2


def test_raw_text_matches_transformers(pretrained, tokenizer):
    texts = [" the ramet", f"a{pretrained.eos_token}<think>", "東京\n"]
    assert tokenizer.encode(texts) == pretrained(texts)["input_ids"]


@pytest.mark.parametrize(
    ("conversation", "options", "message"),
    [
        ([], {}, "one or more messages"),
        (["hello"], {}, "message 0 .* a role"),
        ([user("a"), {"role": "user"}], {}, "content of message 1"),
        ([user([{"type": "image_url"}])], {}, "not text"),
        ([user("\ud800")], {}, "lone surrogate"),
        ([user("\ud800", "system")], {}, "lone surrogate"),
        ([user("a")], {"chat_template": "{{ raise_exception('roles!') }}"}, "refused.*roles!"),
        ([user("a")], {"add_generation_prompt": True, "continue_final_message": True}, "exclude"),
        ([user("a")], {"tools": [{"name": "search"}], "chat_template": "a"}, "no place for tools"),
    ],
)
def test_bad_conversations_are_refused(tokenizer, conversation, options, message):
    with pytest.raises(InvalidInputError, match=message):
        chat_ids(tokenizer, conversation, **options)
