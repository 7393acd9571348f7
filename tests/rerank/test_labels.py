"""Labels as text, and the faults that reading them invites."""

import numpy as np
import pytest
import tokenizers
from transformers import PreTrainedTokenizerFast

from ramet import InvalidInputError, LabelScores, Reranker, rerank
from ramet.text.labels import Labels
from ramet.text.tokenizer import Tokenizer
from support.scripted_llm import ScriptedLLM, graded, perfect_judge


def only_hit(chat_llm, logits, method="yes_no", **settings):
    return Reranker(ScriptedLLM(chat_llm, lambda _: logits), method, **settings).rank("q", [""])[0]


def test_spellings_are_summed_even_far_below_the_top_twenty(
    chat_llm, chat_tokenizer, chat_reference
):
    prompt = "Is it so?"
    logprobs = chat_reference.logits(chat_tokenizer.encode(prompt))[-1].log_softmax(0)
    spelled = [["yes", " yes", "Yes", " Yes", " YES"], ["No", " no"]]
    ids = [[chat_tokenizer.encode(spelling) for spelling in label] for label in spelled]
    ids = [[tokens[0] for tokens in label if len(tokens) == 1] for label in ids]
    assert not {*ids[0], *ids[1]} & {*logprobs.topk(20).indices.tolist()}
    scores = chat_llm.score_labels([prompt], ["yes", {"No", " no"}])
    expected = [logprobs[label].logsumexp(0).item() for label in ids]
    assert scores.logprobs[0].tolist() == pytest.approx(expected, abs=1e-4)
    assert np.ptp(scores.logits - scores.logprobs) < 1e-4


def test_the_sum_of_spellings_counts_and_not_their_maximum(chat_llm):
    hit = only_hit(chat_llm, {"yes": 0.0, " yes": 0.0, "Yes": 0.0, "No": np.log(2)})
    assert hit.relevance == pytest.approx(3 / 5)


def test_labels_are_whole_tokens_and_never_substrings(chat_llm):
    assert only_hit(chat_llm, {"Note": 3.0, " not": 3.0, "Yes": 0.0, "No": 0.0}).score == 0
    with pytest.raises(InvalidInputError, match="'15' has no spelling that is a single token"):
        chat_llm.score_labels(["a"], ["1", "15"])
    with pytest.raises(InvalidInputError, match="'10' has no spelling"):
        Reranker(chat_llm, "rating", max_rating=10)


def test_letters_count_with_a_space_but_not_in_lower_case(chat_llm):
    llm = ScriptedLLM(chat_llm, lambda _: {"a": 3.0, " a": 3.0, "A": 0.0, " B": 1.0, "D": 2.0})
    assert [hit.index for hit in Reranker(llm, "first").rank("q", list("xyz"))] == [1, 0, 2]
    llm = ScriptedLLM(chat_llm, lambda _: {"Y": 1.0, "X": 0.0})
    reranker = Reranker(llm, "setwise", letters="XY", num_children=1)
    assert reranker.rank("q", ["first", "second"])[0].index == 1
    assert "[X] first\n\n[Y] second" in llm.texts[0]


def test_a_sentencepiece_vocabulary_with_brackets_and_long_numbers():
    pieces = ["<unk>", "▁", "A", "▁A", "[A", "A]", "a", "1", "5", "15"]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram([(p, -1.0) for p in pieces], 0))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.decoder = tokenizers.decoders.Metaspace()
    tokenizer = Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend))
    labels = Labels(tokenizer, [*rerank.letter_labels("A"), "1", "5"])
    assert [pieces[token] for token in labels.token_ids] == ["A", "▁A", "[A", "A]", "1", "5"]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["yes", "Yes"], "'yes' and 'Yes' share the token"),
        (["yes", []], "has no spelling"),
        (["yes", ""], "must be a word or a list of spellings"),
        (["yes", 7], "must be a word or a list of spellings"),
    ],
)
def test_bad_labels_are_refused(chat_llm, labels, message):
    with pytest.raises(InvalidInputError, match=message):
        chat_llm.score_labels(["a"], labels)


def test_spellings_can_be_set(chat_llm):
    logits = {"true": 2.0, " true": 9.0, "false": 0.5, "Yes": 9.0}
    hit = only_hit(chat_llm, logits, yes_spellings=["true"], no_spellings=["false"])
    assert hit.score == pytest.approx(1.5)


def test_unlikely_labels_still_give_a_score_and_a_warning(chat_llm, recwarn):
    only_hit(chat_llm, {"Sure": 0.0, "Yes": -3.0})
    assert not recwarn
    with pytest.warns(rerank.RerankWarning, match="less than 1%"):
        hit = only_hit(chat_llm, {"<": 0.0, "Yes": -2000.0, "No": -2001.0})
    assert hit.score == pytest.approx(1.0)


def test_scores_still_order_what_rounds_to_one(chat_llm):
    ranking = Reranker(ScriptedLLM(chat_llm, perfect_judge)).rank("q", graded([50, 900, 60]))
    assert [(hit.index, hit.relevance) for hit in ranking] == [(1, 1), (2, 1), (0, 1)]

    llm = ScriptedLLM(chat_llm, lambda prompt: {"5": perfect_judge(prompt)["Yes"], "4": 0.0})
    ranking = Reranker(llm, "rating").rank("q", graded([50, 900, 60]))
    assert [(hit.index, hit.relevance) for hit in ranking] == [(1, 1), (2, 1), (0, 1)]


def test_what_can_be_read_from_scores():
    logprobs = np.log(np.array([[0.1, 0.1, 0.3]], np.float32))
    scores = LabelScores(logprobs, logprobs + 7)
    assert rerank.label_mass(scores) == pytest.approx([0.5])
    assert rerank.distribution(scores)[0] == pytest.approx([0.2, 0.2, 0.6], abs=1e-6)
    assert rerank.expected_rating(scores) == pytest.approx([1.4])
    assert rerank.share(scores, [1, 2]) == pytest.approx([0.8])
    assert rerank.log_odds(scores) == pytest.approx([np.log(0.25)])
    for chosen in ([], [3], [0, 1, 2]):
        with pytest.raises(InvalidInputError, match="some but not all"):
            rerank.share(scores, chosen)


def test_a_capital_letter_given_as_a_word_does_not_count_its_lower_case(chat_llm):
    as_words = chat_llm.score_labels(["She gave me"], ["A", "I"])
    as_letters = chat_llm.score_labels(["She gave me"], rerank.letter_labels("AI"))
    assert as_words.logprobs == pytest.approx(as_letters.logprobs, abs=1e-4)
