"""`Reranker` over both front doors, and what it refuses."""

import asyncio

import pytest

from ramet import AsyncLLM, InvalidInputError, Reranker, SamplingParams
from ramet.rerank.wording import WORDINGS
from support.scripted_llm import ScriptedLLM, graded, perfect_judge

QUERIES = ["why is the sky blue?", "what do bees eat?"]
LISTS = [["Air scatters light.", "", "Dogs bark."], ["Nectar.", "Bees have wings."]]


@pytest.fixture(scope="module")
def async_llm(chat_folder):
    with AsyncLLM(chat_folder, dtype="float32", device="cpu", kv_cache_tokens=8192) as llm:
        yield llm


@pytest.mark.parametrize("method", WORDINGS)
def test_both_doors_agree_and_both_work_inside_an_event_loop(chat_llm, async_llm, method):
    async def rank():
        reranker = Reranker(async_llm, method)
        together = reranker.rank_many(QUERIES, LISTS)
        many, *each = await asyncio.gather(together, *map(reranker.rank, QUERIES, LISTS))
        return Reranker(chat_llm, method).rank_many(QUERIES, LISTS), many, each

    blocking, *others = asyncio.run(rank())
    for rankings in others:
        for ours, theirs in zip(rankings, blocking, strict=True):
            assert [hit.index for hit in ours] == [hit.index for hit in theirs]
            assert [h.score for h in ours] == pytest.approx([h.score for h in theirs], abs=1e-4)
            assert ours.prompt_tokens == theirs.prompt_tokens > 0


def test_a_cancelled_call_leaves_nothing_running(async_llm):
    async def cancel():
        before = await async_llm.stats()
        call = asyncio.create_task(Reranker(async_llm).rank("q", graded(range(5000))))
        while (await async_llm.stats()).steps == before.steps:
            await asyncio.sleep(0.001)
        call.cancel()
        with pytest.raises(asyncio.CancelledError):
            await call
        assert asyncio.all_tasks() == {asyncio.current_task()}
        assert len(await Reranker(async_llm).rank("q", ["a"], priority=1)) == 1
        return await async_llm.stats()

    stats = asyncio.run(cancel())
    assert stats.running_requests == stats.waiting_requests == 0


def test_sampling_settings_are_neither_used_nor_changed(chat_llm):
    def fail(*_):
        raise KeyboardInterrupt

    llm = ScriptedLLM(chat_llm, perfect_judge)
    Reranker(llm, "listwise").rank("q", graded([1, 2]))
    assert llm.requests[0].params.temperature == 0
    with chat_llm.sampling(temperature=2, n=3) as mine:
        with pytest.raises(KeyboardInterrupt):
            Reranker(chat_llm, "listwise").rank_many(QUERIES, LISTS, on_ranked=fail)
        assert chat_llm.sampling_params == mine
        assert len(Reranker(chat_llm, "listwise").rank(QUERIES[0], LISTS[0])) == 3
    assert chat_llm.sampling_params == SamplingParams()


def test_the_instruction_and_query_are_computed_once(chat_llm):
    chat_llm.reset_prefix_cache()
    before = chat_llm.stats().computed_tokens
    ranking = Reranker(chat_llm).rank(QUERIES[0], [f"{letter} document" for letter in "abcdefgh"])
    computed = chat_llm.stats().computed_tokens - before
    assert computed < ranking.prompt_tokens - 7 * 45


@pytest.mark.parametrize("method", WORDINGS)
def test_priority_and_cache_salt_reach_the_engine(chat_llm, method):
    llm = ScriptedLLM(chat_llm, lambda _: "2]" if method == "listwise" else {"A": 0.0})
    Reranker(llm, method).rank("q", ["a", "b"], priority=3, cache_salt="ours")
    assert {(request.priority, request.cache_salt) for request in llm.requests} == {(3, "ours")}


def test_equal_scores_keep_the_given_order(chat_llm):
    ranking = Reranker(ScriptedLLM(chat_llm, perfect_judge)).rank("q", graded([1, 2] * 20))
    assert [hit.index for hit in ranking] == [*range(1, 40, 2), *range(0, 40, 2)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "magic"}, "'yes_no', 'rating'"),
        ({"windows": 3}, "did you mean 'window'"),
        ({"window": 3}, "window is for first and listwise, not for yes_no"),
        ({"method": "first", "window": 4, "step": 4}, "step=4 must be less than window=4"),
        ({"method": "first", "window": 27}, "only 26 different"),
        ({"method": "setwise", "letters": "AABB"}, "only 2 different"),
        ({"method": "rating", "target_ratings": [6]}, "some but not all of 0 to 5"),
        ({"template": "{query}"}, "must hold {document}"),
        ({"template": "{query}{document}", "instruction": "x"}, "must hold {instruction}"),
        ({"template": "{query.__class__}{document}"}, "takes only the bare"),
        ({"template": "{query}{document}{"}, "literal brace"),
        ({"method": "first", "document_template": "{document}"}, "must hold {label}"),
        ({"yes_spellings": ["No"]}, "share the token 'No'"),
    ],
)
def test_bad_settings(chat_llm, settings, message):
    with pytest.raises(InvalidInputError, match=message):
        Reranker(chat_llm, **settings)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"queries": "q"}, "queries must be a list"),
        ({"queries": ["q", "r"]}, "1 lists of documents for 2 queries"),
        ({"queries": [" "]}, "the query is empty"),
        ({"documents": ["a"]}, "the documents of the query must be a list"),
        ({"documents": [["a", None]]}, "document 1 of the query must be a string"),
        ({"documents": [["\ud83d"]]}, "document 0 of the query is not valid Unicode"),
        ({"top_k": -1}, "top_k=-1"),
        ({"max_tokens_per_doc": 0}, "max_tokens_per_doc=0"),
        ({"priority": 2**40}, "priority"),
        ({"cache_salt": ""}, "cache_salt"),
    ],
)
def test_bad_calls(chat_llm, arguments, message):
    with pytest.raises(InvalidInputError, match=message):
        Reranker(chat_llm).rank_many(**({"queries": ["q"], "documents": [["a"]]} | arguments))
