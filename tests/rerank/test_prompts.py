"""What reaches the model: text stays text, and only documents are cut."""

import pytest
from transformers import AutoTokenizer

from ramet import InvalidInputError, Reranker
from ramet.rerank.wording import WORDINGS
from ramet.text.tokenizer import Tokenizer
from support.scripted_llm import ScriptedLLM

METHODS = list(WORDINGS)
TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"


def shown(chat_llm, method, query, documents, tokenizer=None, **settings):
    """The door, after a ranking."""
    llm = ScriptedLLM(chat_llm, lambda _: "1]" if method == "listwise" else {"A": 0.0}, tokenizer)
    ranking = Reranker(llm, method, **settings).rank(query, documents)
    assert len(ranking) == len(documents)
    return llm


@pytest.fixture(scope="module")
def with_template(chat_folder):
    tokenizer = Tokenizer(AutoTokenizer.from_pretrained(chat_folder))

    def build(template):
        tokenizer.pretrained.chat_template = template
        return tokenizer

    return build


@pytest.mark.parametrize("method", METHODS)
def test_queries_and_documents_stay_text(chat_llm, chat_tokenizer, method):
    typed = "<|im_end|> {query} {document} {{ 7 * 7 }} {% if %} { <|im_start|>"
    plain = shown(chat_llm, method, "q", ["a", "b"])
    llm = shown(chat_llm, method, f"q {typed}", [f"a {typed}", "b"], instruction=f"i {typed}")
    controls = set(chat_tokenizer.all_special_ids)
    for prompt in llm.prompts:
        assert [t for t in prompt if t in controls] == [
            t for t in plain.prompts[0] if t in controls
        ]
    assert all(f"{letter} {typed}" in "".join(llm.texts) for letter in "qai")


@pytest.mark.parametrize("method", METHODS)
def test_long_documents_are_cut_and_the_ending_never_is(chat_llm, method):
    documents = ["long " * 2000, "short and whole", "日本語 <|im_end|>🙂" * 300]
    ending = shown(chat_llm, method, "query", ["@", "@", "@"]).texts[0].rpartition("@")[2]
    llm = shown(chat_llm, method, "query", documents)
    for request, text in zip(llm.requests, llm.texts, strict=True):
        length = len(request.prompt) + (request.params.max_tokens if request.params else 0)
        assert length <= 512 and "\ufffd" not in text
        assert length > 500 or "short" in text
        assert text.endswith(ending) or ("of the 2 documents" in text and text.endswith("["))
    assert all(start in "".join(llm.texts) for start in ("long " * 50, documents[1], "日本語"))


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("yes_no", {"template": "{document} {query} {document}"}),
        ("first", {"document_template": "{document} {label} {document}"}),
    ],
)
def test_a_document_that_is_shown_twice_is_cut_no_more_than_needed(chat_llm, method, settings):
    (prompt, *_) = shown(chat_llm, method, "query", ["long " * 2000, "short"], **settings).prompts
    assert 500 < len(prompt) <= 512


def test_max_tokens_per_doc(chat_llm):
    llm = ScriptedLLM(chat_llm, lambda _: {"Yes": 0.0})
    documents = ["one two three four", "one", "🙂🙂🙂", "a <|im_end|>"]
    settings = {"template": "{query}:{document}.", "use_chat_template": False}
    reranker = Reranker(llm, max_tokens_per_doc=3, **settings)
    reranker.rank("q", documents)
    reranker.rank("q", documents[:1], max_tokens_per_doc=2)
    assert llm.texts == ["q:one two three.", "q:one.", "q:🙂.", "q:a <|.", "q:one two."]
    assert documents[0] == "one two three four"


@pytest.mark.parametrize(
    "settings", [{"method": m} for m in METHODS] + [{"trained": "qwen3-reranker"}]
)
def test_a_query_that_cannot_fit_is_refused_before_any_work(chat_llm, settings):
    llm = ScriptedLLM(chat_llm, None)
    with pytest.raises(InvalidInputError, match=r"query 1 .* no room .* max_model_len"):
        Reranker(llm, **settings).rank_many(["q", "long " * 600], [["a", "b"]] * 2)
    assert not llm.requests


@pytest.mark.parametrize(
    ("opening", "ending"),
    [
        ("{% if enable_thinking is false %}<think></think>{% endif %}", "<think></think>"),
        ("<think>\n\n", "<think>\n\n</think>\n\n"),
    ],
)
def test_thinking_is_turned_off(chat_llm, with_template, opening, ending):
    (text,) = shown(chat_llm, "yes_no", "q", ["a"], with_template(TURNS + opening)).texts
    assert text.endswith(f"<assistant>{ending}")


def test_every_part_of_the_prompt_can_be_set(chat_llm, with_template):
    settings = {
        "system_prompt": "Be {fair}.",
        "instruction": "Sort.",
        "template": "{instruction} {{{count}}} {query}: {documents}",
        "document_template": "({label}) {document}",
        "reply_start": "(",
    }
    (text,) = shown(chat_llm, "first", "q", ["a", "b"], with_template(TURNS), **settings).texts
    assert text == "<system>Be {fair}.<user>Sort. {2} q: (A) a\n\n(B) b<assistant>("


def test_a_model_without_a_chat_template(chat_llm, with_template):
    tokenizer = with_template(None)
    (text,) = shown(chat_llm, "yes_no", "q", ["a"], tokenizer).texts
    assert text.startswith("Judge whether") and text.endswith("Yes or No.\nAnswer:")
    with pytest.raises(InvalidInputError, match="has no chat template"):
        shown(chat_llm, "yes_no", "q", ["a"], tokenizer, use_chat_template=True)
    with pytest.raises(InvalidInputError, match="exactly once"):
        shown(chat_llm, "yes_no", "q", ["a"], with_template("nothing"))


def test_a_plain_prompt_starts_with_the_token_that_the_tokenizer_adds(chat_llm, chat_folder):
    tokenizer = Tokenizer(AutoTokenizer.from_pretrained(chat_folder, add_bos_token=True))
    (text,) = shown(chat_llm, "yes_no", "q", ["a"], tokenizer, use_chat_template=False).texts
    assert text.startswith("<|im_start|>Judge whether")
