"""A large call of texts runs in portions, and must give what it would give whole."""

import time

import numpy as np
import pytest

from ramet import InvalidInputError, SamplingParams
from ramet.front import portions
from ramet.front.intake import Intake

TEXTS = [f"a shared beginning, {index} ü" + "x" * (index % 7) for index in range(40)]
SEEDED = SamplingParams(n=2, max_tokens=3, seed=1, logprobs=0)


@pytest.fixture(autouse=True)
def small_portions(monkeypatch):
    monkeypatch.setattr(portions, "FIRST_PORTION", 50)
    monkeypatch.setattr(portions, "LARGEST_PORTION", 200)


def test_results_equal_those_of_a_whole_call(byte_llm):
    assert len(portions.cut_into_portions(TEXTS, byte_llm.limits.max_model_len)) > 4
    whole = byte_llm.generate(tuple(TEXTS), SEEDED)
    for result, expected in zip(byte_llm.generate(TEXTS, SEEDED), whole, strict=True):
        assert result.prompt == expected.prompt
        assert [o.token_ids for o in result.outputs] == [o.token_ids for o in expected.outputs]
    scores = byte_llm.score_labels(tuple(TEXTS), [1, 2])
    for labels in ([1, 2], iter([1, 2])):
        found = byte_llm.score_labels(TEXTS, labels)
        np.testing.assert_allclose(found.logprobs, scores.logprobs, atol=1e-4)
        np.testing.assert_allclose(found.logits, scores.logits, atol=1e-4)


def test_a_slow_tokenizer_changes_no_batch(byte_llm, monkeypatch):
    def run():
        byte_llm.reset_prefix_cache()
        steps = byte_llm.stats().steps
        return byte_llm.generate(TEXTS, SEEDED), byte_llm.stats().steps - steps

    expected, generate = run(), Intake.generate
    monkeypatch.setattr(Intake, "generate", lambda *given: time.sleep(0.02) or generate(*given))
    assert run() == expected


@pytest.mark.parametrize("last", ["", "y" * 512, "ü" * 256, "\ud800", [999], None])
def test_a_bad_last_prompt_is_refused_before_any_work(byte_llm, last):
    steps = byte_llm.stats().steps
    with pytest.raises(InvalidInputError, match=r"^prompt 40 "):
        byte_llm.generate([*TEXTS, last], SEEDED)
    assert byte_llm.stats().steps == steps


def test_a_text_without_tokens_is_named_and_leaves_nothing_running(byte_llm, monkeypatch):
    encode = byte_llm.intake.tokenizer.encode
    monkeypatch.setattr(
        byte_llm.intake.tokenizer, "encode", lambda texts, _: encode([t.strip() for t in texts])
    )
    with pytest.raises(InvalidInputError, match=r"^prompt 4 is empty"):
        byte_llm.generate([*TEXTS[:4], " ", *TEXTS[4:]], SEEDED)
    assert byte_llm.stats().held_slots == 0 < byte_llm.stats().cached_slots
