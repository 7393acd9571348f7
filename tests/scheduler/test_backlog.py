"""Many requests at once: their order, their counts, and how many a step takes."""

import numpy as np

from ramet.api.messages import EngineRequest, Finish
from ramet.api.sampling import SamplingParams
from ramet.scheduler.prefill_planner import MOST_CHUNKS
from support.simulation import Simulation


def simulation_of(priorities, rows):
    simulation = Simulation(4096, rows, 4096, overlap=True, sharing=False)
    prompt, params = np.ones(3, np.int32), SamplingParams(max_tokens=1)
    for index, priority in enumerate(priorities):
        simulation.scheduler.add(EngineRequest(index, prompt, params, priority=priority))
    return simulation


def test_requests_run_by_priority_and_then_by_arrival_whichever_are_aborted():
    simulation = simulation_of([1, 0, 0, -1, 0, 0, 1, 0], rows=1)
    scheduler = simulation.scheduler
    for aborted in (4, 1):
        scheduler.end(aborted, Finish.ABORT)
    assert scheduler.stats().waiting_requests == 6
    assert scheduler.fairness().local_prefill_backlog_tokens == 6 * 3
    simulation.drain()
    assert list(simulation.finishes) == [4, 1, 3, 2, 5, 7, 0, 6]


def test_ending_all_reaches_the_last_in_line():
    simulation = simulation_of([0] * 5, rows=1)
    simulation.scheduler.end_all(Finish.ABORT)
    ended = [tokens.request_ids.item() for tokens in simulation.scheduler.take_output().tokens]
    assert ended == list(range(5)) and not simulation.scheduler.busy


def test_short_prompts_take_their_rows_over_several_steps():
    scheduler = simulation_of([0] * (MOST_CHUNKS + 5), rows=2 * MOST_CHUNKS).scheduler
    assert [len(scheduler.plan().admissions) for _ in range(2)] == [MOST_CHUNKS, 5]
