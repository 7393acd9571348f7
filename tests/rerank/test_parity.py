"""Each method against the same computation written out with Transformers."""

import itertools
import re
import shutil

import numpy as np
import pytest
import torch

from ramet import LLM, Reranker
from support.models import Reference

QUERY = "why is the sky blue?"
DOCUMENTS = ["Air scatters blue light most.", "", " Bananas — très yellow.\n", "The sky is up."]
YES, NO = (
    [space + case for case in (word, word.title(), word.upper()) for space in ("", " ")]
    for word in ("yes", "no")
)
ONE = "{query} | {document}"


@pytest.fixture
def direct(chat_tokenizer, chat_reference):
    class Direct:
        @staticmethod
        def prompt(turn, start=""):
            text = chat_tokenizer.apply_chat_template(
                [{"role": "user", "content": turn}], add_generation_prompt=True, tokenize=False
            )
            return chat_tokenizer.encode(text + start)

        def chances(self, turn, labels, start=""):
            everything = chat_reference.logits(self.prompt(turn, start))[-1].double().softmax(0)
            encoded = [[chat_tokenizer.encode(s) for s in label] for label in labels]
            sums = [sum(everything[ids[0]] for ids in e if len(ids) == 1) for e in encoded]
            return (torch.stack(sums) / sum(sums)).numpy()

        def best_letters(self, group):
            names = "ABCD"[: len(group)]
            listed = "\n\n".join(f"[{n}] {DOCUMENTS[i]}" for n, i in zip(names, group, strict=True))
            labels = [(n, f" {n}", f"[{n}", f"{n}]") for n in names]
            chances = self.chances(f"{QUERY} | {listed}", labels, "[")
            return [group[place] for place in np.argsort(-chances)]

    return Direct()


def logit(chance):
    return np.log(chance) - np.log1p(-np.asarray(chance))


def assert_matches(ranking, scores, relevances):
    assert [hit.index for hit in ranking] == np.argsort(np.negative(scores)).tolist()
    by_index = sorted(ranking, key=lambda hit: hit.index)
    assert [hit.score for hit in by_index] == pytest.approx(list(scores), abs=1e-3)
    assert [hit.relevance for hit in by_index] == pytest.approx(list(relevances), rel=1e-3)


def test_yes_no(chat_llm, direct):
    turn = (
        "Judge whether the document is relevant to the search query.\n\nQuery: {}\n\nDocument: {}"
        "\n\nIs the document relevant to the query? Answer Yes or No."
    )
    chances = [direct.chances(turn.format(QUERY, text), [YES, NO])[0] for text in DOCUMENTS]
    assert_matches(Reranker(chat_llm).rank(QUERY, DOCUMENTS), logit(chances), chances)


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, np.arange(6) / 5),
        ({"max_rating": 3}, np.arange(4) / 3),
        ({"target_ratings": [4, 5]}, [0, 0, 0, 0, 1, 1]),
    ],
)
def test_rating(chat_llm, direct, settings, weights):
    labels = [(str(rating), f" {rating}") for rating in range(len(weights))]
    means = [direct.chances(f"{QUERY} | {text}", labels) @ weights for text in DOCUMENTS]
    ranking = Reranker(chat_llm, "rating", template=ONE, **settings).rank(QUERY, DOCUMENTS)
    assert_matches(ranking, logit(means), means)


@pytest.mark.parametrize("chat", [True, False])
def test_query_likelihood(chat_llm, direct, chat_tokenizer, chat_reference, chat):
    means = []
    for text in DOCUMENTS:
        turn = f"Passage: {text}\n\nWrite a question that this passage answers."
        prompt = direct.prompt(turn) if chat else chat_tokenizer.encode(turn + "\nQuestion:")
        reply = chat_tokenizer.encode(QUERY if chat else f" {QUERY}")
        means.append(chat_reference.output_logprobs(prompt, reply).mean())
    reranker = Reranker(chat_llm, "query_likelihood", use_chat_template=chat)
    assert_matches(reranker.rank(QUERY, DOCUMENTS), means, np.exp(means))


@pytest.mark.parametrize(("end", "reply"), [(":", f" {QUERY}"), (":\n", QUERY)])
def test_the_query_gets_a_space_only_where_the_template_ends_without_one(
    chat_llm, chat_tokenizer, chat_reference, end, reply
):
    settings = {"template": "{document} Question" + end, "use_chat_template": False}
    (hit,) = Reranker(chat_llm, "query_likelihood", **settings).rank(QUERY, ["Air."])
    prompt, reply = map(chat_tokenizer.encode, (f"Air. Question{end}", reply))
    expected = chat_reference.output_logprobs(prompt, reply).mean()
    assert hit.score == pytest.approx(expected, abs=1e-3)


def test_pairwise(chat_llm, direct):
    odds = np.zeros((4, 4))
    for a, b in itertools.permutations(range(4), 2):
        turn = f"{QUERY} | {DOCUMENTS[a]} | {DOCUMENTS[b]}"
        odds[a, b] = logit(direct.chances(turn, [YES, NO])[0])
    wins = ((1 / (1 + np.exp((odds.T - odds) / 2))).sum(axis=1) - 0.5) / 3
    settings = {"method": "pairwise", "template": "{query} | {document_a} | {document_b}"}
    ranking = Reranker(chat_llm, pairwise_sort="all_pairs", **settings).rank(QUERY, DOCUMENTS)
    assert_matches(ranking, wins, wins)

    best = 3
    for rival in (2, 1, 0):
        best = rival if odds[rival, best] >= odds[best, rival] else best
    (hit,) = Reranker(chat_llm, pairwise_sort="bubble", **settings).rank(QUERY, DOCUMENTS, 1)
    assert hit.index == best


def test_setwise(chat_llm, direct):
    heap, order = [0, 1, 2, 3], []
    while len(heap) > 1:
        place = heap.index(direct.best_letters(heap)[0])
        heap[0], heap[place] = heap[place], heap[0]
        order.append(heap[0])
        heap = [heap[-1], *heap[1:-1]]
    ranking = Reranker(chat_llm, "setwise", template="{query} | {documents}").rank(QUERY, DOCUMENTS)
    assert [hit.index for hit in ranking] == order + heap


def test_first(chat_llm, direct):
    order = [0, *direct.best_letters([1, 2, 3])]
    order[:3] = direct.best_letters(order[:3])
    reranker = Reranker(chat_llm, "first", template="{query} | {documents}", window=3, step=1)
    assert [hit.index for hit in reranker.rank(QUERY, DOCUMENTS, top_k=2)] == order[:2]


def test_listwise(chat_folder, chat_tokenizer, direct, tmp_path):
    """With an output layer that can only write a few digits and marks."""
    folder = shutil.copytree(chat_folder, tmp_path / "model")
    reference = Reference(chat_folder)
    silent = torch.ones(len(chat_tokenizer), dtype=torch.bool)
    silent[chat_tokenizer.convert_tokens_to_ids([*"1234,;.:-!?/"])] = False
    reference.model.lm_head.weight.data[silent] = 0
    reference.model.save_pretrained(folder)

    queries = [f"{QUERY} {number}" for number in range(8)]
    with LLM(folder, dtype="float32", device="cpu", kv_cache_tokens=2048) as llm:
        reranker = Reranker(llm, "listwise", template="{documents} | {query}")
        rankings = reranker.rank_many(queries, [DOCUMENTS] * 8)
    listed = "\n\n".join(f"[{number}] {text}" for number, text in enumerate(DOCUMENTS, 1))
    budget = len(chat_tokenizer.encode("[1] > [2] > [3] > [4]")) * 5 // 4
    orders = []
    for query in queries:
        reply = reference.greedy(direct.prompt(f"{listed} | {query}", "["), budget)
        named = [int(n) - 1 for n in re.findall(r"\d+", chat_tokenizer.decode(reply)) if int(n) < 5]
        orders.append(list(dict.fromkeys([*named, 0, 1, 2, 3])))
    assert [[hit.index for hit in ranking] for ranking in rankings] == orders
    assert any(order != [0, 1, 2, 3] for order in orders)
