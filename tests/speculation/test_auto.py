import numpy as np

from ramet.api.messages import EngineRequest
from ramet.api.sampling import SamplingParams
from ramet.api.speculation import SpeculativeConfig
from ramet.scheduler.cost_model import CostModel, Work
from ramet.scheduler.horizons import Draft, Horizons
from ramet.scheduler.sequence import Sequence

DRAFT = Draft(np.zeros(8, np.int32), confidence=3)


def horizons_after(sizes):
    """For a device that has run steps of these numbers of tokens and reads."""
    model = CostModel()
    for tokens, reads in sizes:
        model.observe(Work(tokens, reads), 0.05 + 0.002 * tokens + 0.001 * reads)
    return Horizons(SpeculativeConfig(method="suffix"), model)


def sequence():
    prompt = np.zeros(4, np.int32)
    return Sequence(EngineRequest(0, prompt, SamplingParams()), (0, 0), prompt, 4)


def test_a_lone_request_tries_drafts_before_their_cost_is_known():
    horizons = horizons_after([(170, 1)] + [(1, 1)] * 20)
    assert horizons.choose({sequence(): DRAFT}, Work(1, 1), pause=0)[0] >= 6


def test_a_request_whose_drafts_fail_gets_a_shorter_horizon_than_its_neighbour():
    horizons, right, wrong = (
        horizons_after([(170, 1), (1, 1), (9, 9), (40, 40)]),
        sequence(),
        sequence(),
    )
    for _ in range(20):
        horizons.record(right, DRAFT, verified=8, accepted=8)
        horizons.record(wrong, DRAFT, verified=8, accepted=0)
    counts = horizons.choose({right: DRAFT, wrong: DRAFT}, Work(2, 2), pause=0)
    assert counts[0] == 8
    assert counts[1] <= 3


def test_no_drafts_where_a_step_without_overlap_costs_more_than_they_gain():
    horizons = horizons_after([(170, 1), (1, 1), (9, 9)])
    assert horizons.choose({sequence(): DRAFT}, Work(1, 1), pause=1.0)[0] == 0
