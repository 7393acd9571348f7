"""Alternatives that are written from arrays, against the obvious way."""

import json

import numpy as np
import pytest

from ramet.api.messages import Alternatives
from ramet.protocol.alternatives import ListWriter, MapWriter
from ramet.protocol.json_text import write_json

NAMES = ["a", "b", "a", ",", "%b", "%", "\n", '"}]', "\\", "é🌱", "b", ""]


def positions(count, width):
    """Each one's own token and log-probability, and the likeliest, of which some are ruled out."""
    rng = np.random.default_rng(width)
    ids = rng.random((count, len(NAMES))).argsort()[:, :width].astype(np.int32)
    logprobs = -np.sort(10 ** rng.uniform(-9, 2, ids.shape)).astype(np.float32)
    logprobs[np.arange(width) > rng.integers(0, 2 * width, (count, 1))] = -np.inf
    own = rng.integers(0, len(NAMES), count), -rng.random(count, np.float32)
    return *own, Alternatives(ids, logprobs)


def allowed(likeliest):
    for ids, values in zip(likeliest.token_ids.tolist(), likeliest.logprobs.tolist(), strict=True):
        yield [(token, value) for token, value in zip(ids, values, strict=True) if value > -np.inf]


@pytest.mark.parametrize(("count", "width"), [(1, 1), (50, 1), (200, 7)])
def test_a_list_has_each_allowed_token(count, width):
    writer = ListWriter(len(NAMES), lambda token: {"token": NAMES[token]})
    given = positions(count, width)
    assert json.loads(write_json(writer(*given))) == [
        [{"token": NAMES[token], "logprob": value} for token, value in top]
        for top in allowed(given[2])
    ]


@pytest.mark.parametrize(("count", "width"), [(1, 1), (50, 1), (200, 7)])
def test_a_map_has_its_own_token_and_of_one_name_the_likeliest(count, width):
    tokens, logprobs, likeliest = given = positions(count, width)
    expected = []
    for *own, top in zip(tokens.tolist(), logprobs.tolist(), allowed(likeliest), strict=True):
        named = {}
        for token, value in [*top, own]:
            named.setdefault(NAMES[token], value)
        expected.append([*named.items()])
    written = MapWriter(len(NAMES), NAMES.__getitem__)(*given)
    assert json.loads(write_json(written), object_pairs_hook=list) == expected


@pytest.mark.parametrize("odd", [2**70, "\ud83c"])
def test_written_json_goes_beside_any_value_that_json_can_spell(odd):
    assert json.loads(write_json([odd, b'{"a":1}']).decode()) == [odd, {"a": 1}]
