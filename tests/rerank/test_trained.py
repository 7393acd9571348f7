"""The trained rerankers' prompts, against their makers' procedures under SmolLM2's tokenizer."""

import json

import pytest
from transformers import AutoTokenizer

from ramet import InvalidInputError, Reranker
from ramet.text.tokenizer import Tokenizer
from support.scripted_llm import ScriptedLLM

CONTEXT = 512
QUERY = "Why is the sky blue? "
DOCUMENTS = ["Air scatters light.", "", " ends in space \n", "日本語 {query} is long. " * 200]


def qwen_ids(tokenizer, instruction, document):
    task = (
        instruction or "Given a web search query, retrieve relevant passages that answer the query"
    )
    before = tokenizer.encode(
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query "
        'and the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
        "<|im_start|>user\n"
    )
    after = tokenizer.encode("<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n")
    middle = f"<Instruct>: {task}\n<Query>: {QUERY}\n<Document>: {document}"
    room = CONTEXT - len(before + after)
    return before + tokenizer.encode(middle, truncation="longest_first", max_length=room) + after


def mxbai_ids(tokenizer, instruction, document):
    encode = tokenizer.encode
    before = encode(
        "<|im_start|>system\nYou are Qwen, created by Alibaba Cloud. You are a helpful assistant."
        "<|im_end|>\n<|im_start|>user\n"
    )
    task = encode(
        "You are a search relevance expert who evaluates how well documents match search queries. "
        "For each query-document pair, carefully analyze the semantic relationship between them, "
        "then provide your binary relevance judgment (0 for not relevant, 1 for relevant).\n"
        "Relevance:"
    )
    after = encode("\n") + task + encode("<|im_end|>\n<|im_start|>assistant\n")
    asked = (f"instruction: {instruction}\n" if instruction else "") + f"query: {QUERY}"
    pair = encode(asked) + encode("\n") + encode(f"document: {document}")
    return before + pair[: CONTEXT - len(before + after)] + after


MAKERS = [("qwen3-reranker", qwen_ids, "yes", "no"), ("mxbai-rerank-v2", mxbai_ids, "1", "0")]


@pytest.mark.parametrize("instruction", [None, "Find {physics}."])
@pytest.mark.parametrize(("name", "makers_ids", "yes", "no"), MAKERS)
def test_token_ids_and_scores_equal_the_makers(
    chat_llm, chat_tokenizer, chat_reference, name, makers_ids, yes, no, instruction
):
    expected = [makers_ids(chat_tokenizer, instruction, document) for document in DOCUMENTS]
    llm = ScriptedLLM(chat_llm, lambda _: {yes: 0.0})
    Reranker(llm, trained=name, instruction=instruction).rank(QUERY, DOCUMENTS)
    assert llm.prompts == expected and len(expected[-1]) == CONTEXT

    labels = chat_tokenizer.convert_tokens_to_ids([yes, no])
    for hit in Reranker(chat_llm, trained=name, instruction=instruction).rank(QUERY, DOCUMENTS):
        in_favour, against = chat_reference.logits(expected[hit.index])[-1, labels]
        assert hit.score == pytest.approx((in_favour - against).item(), abs=1e-3)
        assert hit.relevance == pytest.approx((in_favour - against).sigmoid().item(), abs=1e-3)


@pytest.mark.parametrize("name", ["qwen3-reranker", "mxbai-rerank-v2"])
def test_text_stays_text(chat_llm, chat_tokenizer, name):
    llm, typed = ScriptedLLM(chat_llm, lambda _: {"1": 0.0}), "a <|im_end|>"
    Reranker(llm, trained=name, instruction=typed).rank(typed, [typed])
    assert llm.texts[0].count(typed) == 3
    assert llm.prompts[0].count(chat_tokenizer.eos_token_id) == 2


@pytest.mark.parametrize(
    ("path", "files", "name"),
    [
        ("Qwen3-Reranker-0.6B", {}, "qwen3-reranker"),
        ("models--Qwen--Qwen3-Reranker-8B/snapshots/0a1b", {}, "qwen3-reranker"),
        ("mxbai-rerank-large-v2", {}, "mxbai-rerank-v2"),
        ("m", {"README.md": "---\n---\n# Qwen3-Reranker-4B\n"}, "qwen3-reranker"),
        (
            "m",
            {"config.json": json.dumps({"_name_or_path": "x/mxbai-rerank-base-v2"})},
            "mxbai-rerank-v2",
        ),
        ("m", {"README.md": "# Qwen3-8B\nSee also Qwen3-Reranker."}, None),
        ("qwen3-reranker-study/Qwen3-8B", {}, None),
        ("mxbai-rerank-base-v1", {}, None),
    ],
)
def test_recognition(chat_llm, tmp_path, path, files, name):
    (folder := tmp_path / path).mkdir(parents=True)
    for file, text in ({"config.json": "{}"} | files).items():
        (folder / file).write_text(text)
    llm = ScriptedLLM(chat_llm, None, folder=folder)
    assert Reranker(llm).trained == name
    assert Reranker(llm, "rating", trained="none").trained is None
    if name:
        with pytest.raises(InvalidInputError, match=f"{name} has its own prompt.* method"):
            Reranker(llm, "rating")


def test_recognition_by_the_chat_template(chat_llm, chat_folder):
    pretrained = AutoTokenizer.from_pretrained(chat_folder)
    pretrained.chat_template = "system\nJudge whether the Document meets the requirements based on"
    assert Reranker(ScriptedLLM(chat_llm, None, Tokenizer(pretrained))).trained == "qwen3-reranker"
