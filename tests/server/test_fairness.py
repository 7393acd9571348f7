"""Reading and changing prefill's share, over HTTP and in Python."""

import dataclasses
import json

import pytest

from ramet import InvalidInputError
from ramet.api.fairness import SERVING_DEFAULTS, FairnessStatus
from ramet.api.options import EngineOptions
from ramet.server.launch import with_serving_defaults

PATH = "/prefill_fairness"
SHARE, HALF_LIFE = "prefill_compute_share", "prefill_compute_half_life"
INVALID = [
    *({SHARE: share} for share in (0, 1, -0.5, True, "most", [0.5], float("nan"))),
    *({SHARE: "auto", HALF_LIFE: life} for life in (0, "fast", float("inf"))),
    {SHARE: 0.5, HALF_LIFE: 1},
    {HALF_LIFE: "smooth"},
    {SHARE: 0.5, "max_parallel_prefills": 2},
    {SHARE: 0.5, "self": 1},
    [],
    None,
    "auto",
]


@pytest.fixture
def first_status(server):
    status = server.http.get(PATH).json()
    yield status
    server.post(PATH, **{SHARE: status[SHARE]})


def test_serving_defaults_fill_only_what_is_unset(first_status):
    assert list(first_status) == [field.name for field in dataclasses.fields(FairnessStatus)]
    assert first_status.items() >= SERVING_DEFAULTS.given().items()
    chosen = with_serving_defaults(EngineOptions(model="m", prefill_compute_share="off"))
    assert chosen.prefill_compute_share is None
    assert chosen.prefill_policy == SERVING_DEFAULTS.prefill_policy


def test_a_post_replaces_both_settings(server, first_status):
    status = server.post(PATH, **{SHARE: "auto", HALF_LIFE: "responsive"}).json()
    assert (status[SHARE], status[f"effective_{HALF_LIFE}_seconds"]) == ("auto", 0.5)
    status = server.post(PATH, **{SHARE: 0.3}).json()
    assert (status[f"effective_{SHARE}"], status[HALF_LIFE]) == (0.3, None)
    assert server.metrics()[SHARE] == 0.3
    assert server.post(PATH).json()[f"effective_{SHARE}"] is None


def test_an_invalid_body_changes_nothing(server, first_status):
    server.wait_idle()
    before = server.post(PATH, **{SHARE: "auto", HALF_LIFE: 7}).json()
    for content in [*map(json.dumps, INVALID), "", "{"]:
        reply = server.http.post(
            PATH, content=content, headers={"Content-Type": "application/json"}
        )
        assert (reply.status_code, "message" in reply.json()["error"]) == (400, True), content
        assert server.http.get(PATH).json() == before


def test_llm_has_the_same_controls(llm):
    assert llm.prefill_fairness().prefill_compute_share is None
    status = llm.set_prefill_fairness("auto", 3)
    with pytest.raises(InvalidInputError, match="needs prefill_compute_share=auto"):
        llm.set_prefill_fairness(0.5, 3)
    assert llm.prefill_fairness() == status and status.prefill_compute_half_life == 3
    assert llm.set_prefill_fairness().effective_prefill_compute_share is None
