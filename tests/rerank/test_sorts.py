"""With a perfect judge, every sort finds the true top k."""

import time

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ramet import InvalidInputError, Reranker
from ramet.front.intake import Intake
from ramet.rerank import RerankSettings, RerankWarning
from ramet.rerank.methods import choose_sort
from support.scripted_llm import ScriptedLLM, graded, perfect_judge

SORTS = [
    {"method": "pairwise"},
    {"method": "pairwise", "pairwise_sort": "bubble"},
    {"method": "pairwise", "pairwise_sort": "all_pairs"},
    {"method": "setwise"},
    {"method": "first", "window": 5, "step": 3},
    {"method": "listwise", "window": 12, "step": 5},
]


def sort_directly(chosen, grades, top_k):
    steps, verdicts = choose_sort(chosen)(len(grades), top_k), None
    try:
        while True:
            groups = steps.send(verdicts)
            assert all(2 <= len({*g}) == len(g) <= chosen.documents_per_prompt for g in groups)
            if chosen.method == "pairwise":
                verdicts = [100.0 * np.sign(grades[a] - grades[b]) for a, b in groups]
            else:
                verdicts = [np.argsort([-grades[index] for index in g]).tolist() for g in groups]
    except StopIteration as finished:
        return [hit.index for hit in finished.value]


def assert_true_top(chosen, grades, top_k):
    order = sort_directly(chosen, grades, top_k)
    assert sorted(order) == list(range(len(grades)))
    assert [grades[index] for index in order[:top_k]] == sorted(grades, reverse=True)[:top_k]


@pytest.mark.parametrize("window", range(2, 8))
def test_windows_reach_rank_one_however_depth_and_step_align(window):
    for step in range(1, window):
        chosen = RerankSettings(method="first", window=window, step=step)
        for depth in range(18):
            for top_k in range(depth + 2):
                assert_true_top(chosen, list(range(depth)), top_k)  # The best starts last.


@settings(max_examples=400, deadline=None)
@given(st.lists(st.integers(0, 40), max_size=45), st.integers(0, 50), st.data())
def test_any_depth_and_shape(grades, top_k, data):
    window = data.draw(st.integers(2, 26))
    shapes = [
        *SORTS[:3],
        {"method": "setwise", "num_children": window - 1},
        {"method": "listwise", "window": window, "step": data.draw(st.integers(1, window - 1))},
    ]
    assert_true_top(RerankSettings(**data.draw(st.sampled_from(shapes))), grades, top_k)


@pytest.mark.parametrize("chosen", SORTS, ids=str)
@pytest.mark.parametrize("top_k", [None, 0, 4])
def test_through_prompts_and_labels(chat_llm, chosen, top_k):
    lists = [np.random.default_rng(n).permutation(n).tolist() for n in (0, 1, 2, 3, 0, 14)]
    reranker = Reranker(ScriptedLLM(chat_llm, perfect_judge), **chosen)
    rankings = reranker.rank_many(["query"] * len(lists), map(graded, lists), top_k)
    for grades, ranking in zip(lists, rankings, strict=True):
        assert [grades[hit.index] for hit in ranking] == sorted(grades, reverse=True)[:top_k]
        hits = [*ranking, *ranking.rest]
        assert sorted(hit.index for hit in hits) == list(range(len(grades)))
        assert (np.diff([hit.score for hit in hits]) < 0).all()
        assert all(0 <= hit.relevance <= 1 for hit in hits)


def test_the_top_ten_of_a_hundred_take_one_pass_of_nine_windows(chat_llm):
    llm = ScriptedLLM(chat_llm, perfect_judge)
    ranking = Reranker(llm, "first").rank("query", graded(range(100)), top_k=10)
    assert [hit.index for hit in ranking] == list(range(99, 89, -1))
    assert len(llm.requests) == 9


def test_pairwise_cancels_a_bias_for_the_first_document(chat_llm):
    def biased(prompt):
        logits = perfect_judge(prompt)
        return logits | {"Yes": logits["Yes"] + 60}

    for chosen in SORTS[:3]:
        ranking = Reranker(ScriptedLLM(chat_llm, biased), **chosen).rank("q", graded([1, 3, 2]))
        assert [hit.index for hit in ranking] == [1, 2, 0]


@pytest.mark.parametrize(
    ("reply", "order"),
    [
        ("3] > [3] > [1]", [2, 0, 1, 3]),
        ("0] > [15] > [4] > [99]", [3, 0, 1, 2]),
        ("2] beats the 4 others, then [3]", [1, 2, 0, 3]),
        ("4, 2, 1]", [3, 1, 0, 2]),
        ("2 > 4 > 1", [1, 3, 0, 2]),
        ("<think>[4]</think> [2]", [1, 0, 2, 3]),
        ("4] > [", [3, 0, 1, 2]),
    ],
)
def test_a_malformed_permutation_loses_and_repeats_nothing(chat_llm, reply, order):
    reranker = Reranker(ScriptedLLM(chat_llm, lambda _: reply), "listwise")
    assert [hit.index for hit in reranker.rank("query", list("abcd"))] == order


@pytest.mark.parametrize("reply", ["", "I cannot rank these."])
def test_replies_that_name_nothing_keep_the_order_and_are_reported(chat_llm, reply):
    reranker = Reranker(ScriptedLLM(chat_llm, lambda _: reply), "listwise", window=3)
    with pytest.warns(RerankWarning, match="name no document"):
        assert [hit.index for hit in reranker.rank("query", list("abcde"))] == [0, 1, 2, 3, 4]


def test_the_sorts_of_many_queries_share_batches(chat_llm):
    llm = ScriptedLLM(chat_llm, perfect_judge)
    Reranker(llm, "setwise").rank_many(["query"] * 16, [graded(range(8))] * 16)
    alone = ScriptedLLM(chat_llm, perfect_judge)
    Reranker(alone, "setwise").rank("query", graded(range(8)))
    assert len(llm.requests) == 16 * len(alone.requests)
    assert len(llm.batches) <= 2 * len(alone.batches)


def test_a_slow_tokenizer_changes_no_batch(chat_llm, monkeypatch):
    def run():
        chat_llm.reset_prefix_cache()
        steps = chat_llm.stats().steps
        ranking = Reranker(chat_llm).rank("query", graded(range(60)))
        return [hit.score for hit in ranking], chat_llm.stats().steps - steps

    expected, score = run(), Intake.score_labels
    monkeypatch.setattr(Intake, "score_labels", lambda *given: time.sleep(0.1) or score(*given))
    assert run() == expected


def test_a_table_or_a_set_is_no_list_of_documents(chat_llm):
    table = pd.DataFrame({"text": ["a", "b"]})
    for documents in (table, {"a", "b"}):
        with pytest.raises(InvalidInputError, match="must be a list"):
            Reranker(chat_llm).rank("query", documents)
    with pytest.raises(InvalidInputError, match="give one of its columns"):
        chat_llm.generate(table)


def test_work_starts_small_and_only_so_much_of_it_is_held(chat_llm):
    llm, finished = ScriptedLLM(chat_llm, perfect_judge), {}
    lists = [graded(range(10))] * 100 + [graded(range(1500))]
    rankings = Reranker(llm).rank_many(["query"] * 101, lists, on_ranked=finished.__setitem__)
    assert [ranking[0].index for ranking in rankings] == [9] * 100 + [1499]
    assert finished == dict(enumerate(rankings))
    assert 16 in llm.batches and llm.most_waiting <= 1024 + 128
    assert sum(ranking.prompt_tokens for ranking in rankings) == sum(map(len, llm.prompts))
