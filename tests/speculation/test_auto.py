import numpy as np

from ramet.api.messages import EngineLimits
from ramet.api.speculation import SpeculativeConfig
from ramet.scheduler.cost_model import CostModel, Work
from ramet.scheduler.horizons import Drafts, Horizons
from ramet.scheduler.rows import Rows


def drafts_of(*confidences):
    count = len(confidences)
    levels = np.array([np.broadcast_to(each, 8) for each in confidences])
    return Drafts(np.arange(count), np.full(count, 8), np.zeros((count, 8), np.int32), levels)


def horizons_after(sizes):
    """For a device that has run steps of these numbers of tokens and reads."""
    model, rows = CostModel(), Rows(2, EngineLimits(256, 64, 64, 0, ()))
    rows.horizon[:] = -1
    for tokens, reads in sizes:
        model.observe(Work(tokens, reads), 0.05 + 0.002 * tokens + 0.001 * reads)
    return Horizons(SpeculativeConfig(method="suffix"), model, rows)


def test_a_lone_request_tries_drafts_before_their_cost_is_known():
    horizons = horizons_after([(170, 1)] + [(1, 1)] * 20)
    assert horizons.choose(drafts_of(3), Work(1, 1), pause=0)[0] >= 6


def test_a_request_whose_drafts_fail_gets_a_shorter_horizon_than_its_neighbour():
    horizons, drafts = horizons_after([(170, 1), (1, 1), (9, 9), (40, 40)]), drafts_of(3, 3)
    for _ in range(20):
        horizons.record(drafts, horizons=np.array([8, 8]), accepted=np.array([8, 0]))
    counts = horizons.choose(drafts, Work(2, 2), pause=0)
    assert counts[0] == 8
    assert counts[1] <= 3


def test_drafts_that_were_not_verified_earn_trust_if_they_were_right():
    horizons, drafts = horizons_after([(170, 1), (1, 1), (9, 9), (40, 40)]), drafts_of(1, 1)
    drafts.tokens[1] = 7  # Each row's newest token is 0.
    at_first, _ = horizons.choose(drafts, Work(2, 2), pause=0)
    for _ in range(20):
        horizons.record(drafts, horizons=np.array([0, 0]), accepted=np.array([0, 0]))
    right, wrong = horizons.choose(drafts, Work(2, 2), pause=0)
    assert wrong < at_first < right


def test_a_draft_is_cut_where_its_confidence_falls():
    horizons = horizons_after([(170, 1), (1, 1), (9, 9), (40, 40)])
    counts = horizons.choose(drafts_of(3, [3, 3, 0, 0, 0, 3, 3, 3]), Work(2, 2), pause=0)
    assert counts[0] == 8
    assert 2 <= counts[1] <= 3


def test_no_drafts_where_a_step_without_overlap_costs_more_than_they_gain():
    horizons = horizons_after([(170, 1), (1, 1), (9, 9)])
    assert horizons.choose(drafts_of(3), Work(1, 1), pause=1.0)[0] == 0
