"""Text made in pieces equals the text decoded at once, cut at its first stop string."""

import random

import pytest

from ramet.text.detokenizer import Detokenizer
from ramet.text.stops import StopFinder

FRAGMENTS = ["a", "b", "ab", " the", " ", "\n", "é", "東京", "🌱", "👩‍🔬", "\ufffd", "<think>"]


def detokenize(tokenizer, ids, rng, stops=(), include=False, min_tokens=0, skip_special=True):
    """The text and the number of tokens kept, when the ids arrive in random pieces."""
    finder = StopFinder(stops, include) if stops else None
    detokenizer = Detokenizer(tokenizer.token_bytes(skip_special), finder, min_tokens)
    text, kept = "", 0
    while kept < len(ids) and detokenizer.stop_string is None:
        piece, used = detokenizer.add(ids[kept : kept + rng.choice([1, 1, 2, 5])])
        text, kept = text + piece, kept + used
    return text + detokenizer.flush(), kept


def continuation(pretrained, ids, skip_special=True):
    """What Transformers' text gains when the ids follow a prompt."""
    prompt = pretrained.encode("a", add_special_tokens=False)
    return pretrained.decode(prompt + ids, skip_special_tokens=skip_special)[1:]


def random_ids(pretrained, rng):
    text = "".join(rng.choices([*FRAGMENTS, pretrained.eos_token], k=rng.randint(1, 12)))
    return pretrained.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("skip_special", [True, False])
def test_pieces_equal_the_whole(pretrained, tokenizer, skip_special):
    rng = random.Random(0)
    for _ in range(300):
        ids = random_ids(pretrained, rng)
        expected = continuation(pretrained, ids, skip_special)
        assert detokenize(tokenizer, ids, rng, skip_special=skip_special) == (expected, len(ids))


def test_any_ids_decode_the_same_in_pieces(pretrained, tokenizer):
    """Sampling makes invalid UTF-8, and ids beyond the tokenizer's vocabulary."""
    rng = random.Random(1)
    byte_level = "Ġ" in pretrained.get_vocab()
    for _ in range(300):
        ids = [*rng.choices(range(300), k=20), len(pretrained) + 7, *rng.choices(range(300), k=3)]
        text, _ = detokenize(tokenizer, ids, rng)
        at_once = Detokenizer(tokenizer.token_bytes(True), None, 0)
        assert text == at_once.add(ids)[0] + at_once.flush()
        if byte_level:  # With byte fallback, Transformers also voids the valid bytes nearby.
            assert text == pretrained.decode(ids, skip_special_tokens=True)


def test_stop_strings_match_a_slow_search(pretrained, tokenizer):
    rng = random.Random(2)
    stopped = 0
    for _ in range(400):
        ids = random_ids(pretrained, rng)
        stops = ["".join(rng.choices(FRAGMENTS, k=2))[: rng.randint(1, 4)] for _ in range(3)]
        include, min_tokens = rng.random() < 0.5, rng.choice([0, 0, 3])
        whole = continuation(pretrained, ids)
        spelled = [tokenizer.token_bytes(True)[token] for token in ids]
        # The whole characters that each number of tokens gives.
        sizes = [len(b"".join(spelled[:n]).decode(errors="ignore")) for n in range(len(ids) + 1)]
        matches = [
            (start + len(stop), start)
            for stop in stops
            for start in range(len(whole))
            if whole.startswith(stop, start) and start + len(stop) > sizes[: min_tokens + 1][-1]
        ]
        expected = whole, len(ids)
        if matches:
            end, start = min(matches)
            kept = next(n for n, size in enumerate(sizes) if size >= end)
            expected = whole[: end if include else start], kept
            stopped += 1
        assert detokenize(tokenizer, ids, rng, stops, include, min_tokens) == expected
    assert 100 < stopped < 350


def test_only_a_possible_stop_string_is_held_back():
    finder = StopFinder(["</answer>"], include_stop=False)
    pieces = [finder.add(piece) for piece in ("a <", "/a", "> b </", "answer> c")]
    assert pieces == ["a ", "", "</a> b ", ""]
    assert finder.found == "</answer>"
