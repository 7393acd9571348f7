import numpy as np
import pytest
import torch

from ramet.api.messages import EngineRequest, Finish
from ramet.api.sampling import SamplingParams
from ramet.kernels.attention import choose_tiling
from ramet.kernels.work_list import build_work_list
from ramet.scheduler import sharing
from support.simulation import Simulation


def add(simulation, request_id, prompt, max_tokens=1, **fields):
    params = SamplingParams(max_tokens=max_tokens)
    simulation.scheduler.add(
        EngineRequest(request_id, np.array(prompt, np.int32), params, **fields)
    )


def second_plan(prompts, tiling):
    simulation = Simulation(8192, 64, 8192, overlap=True, tiling=tiling)
    for index, prompt in enumerate(prompts):
        add(simulation, index, prompt, max_tokens=8)
    simulation.scheduler.plan()
    plan = simulation.scheduler.plan()
    assert len(plan.token_ids) == len(prompts)
    return plan, simulation.scheduler.stats().held_slots


@pytest.mark.parametrize("triton", [False, True])
@pytest.mark.parametrize("heads", [16, 32])
def test_sixteen_decodes_read_their_prefix_once(request, triton, heads):
    device = request.getfixturevalue("triton_device") if triton else "cpu"
    tiling = choose_tiling(torch.empty(0, dtype=torch.bfloat16, device=device), heads, 8, 128)
    plan, distinct = second_plan([[7] * 2000 + [index] * 5 for index in range(8, 24)], tiling)
    assert distinct == 2000 + 16 * 6
    assert build_work_list(plan.segments, plan.spans, tiling).slots_read <= 1.2 * distinct


def test_prefixes_are_shared_at_every_depth():
    tiling = choose_tiling(torch.empty(0), 16, 8, 128)
    prompts = [
        [0] * 300 + [1 + index // 8] * 200 + [3 + index // 2] * 100 + [index] for index in range(16)
    ]
    plan, distinct = second_plan(prompts, tiling)
    assert build_work_list(plan.segments, plan.spans, tiling).slots_read == distinct


def test_the_turns_of_a_long_chat_add_nothing_to_a_steps_layout():
    simulation = Simulation(512, 4, 512, overlap=False)
    for turn in range(1, 21):  # Each leaves a branch that later turns do not follow.
        add(simulation, turn, [0] * 4 * turn + [1])
        simulation.drain()
    for index in (0, 1):
        add(simulation, 30 + index, [0] * 90 + [index], max_tokens=8)
    simulation.step()
    tips = [sequence.tip for sequence in simulation.scheduler.rows.sequences.values()]
    children = sharing._link_forks(tips)
    (fork,) = children[None]
    assert fork.end == 90 and children[fork] == tips


def test_equal_prompts_share_their_last_position():
    simulation = Simulation(64, 8, 64, overlap=True)
    for index in range(8):
        add(simulation, index, [0, 1] * 10, sample_index=index)
    simulation.drain()
    assert simulation.scheduler.stats().computed_tokens == 20


def test_a_follower_takes_over_the_prefix_of_an_aborted_leader():
    simulation = Simulation(64, 4, 8, overlap=True)
    add(simulation, 0, [0] * 30 + [1])
    add(simulation, 1, [0] * 31)
    simulation.step()
    simulation.step()
    simulation.scheduler.end(0, Finish.ABORT)
    simulation.drain()
    assert simulation.scheduler.stats().computed_tokens == 31


def test_a_chunked_prompt_is_one_node():
    simulation = Simulation(64, 1, 4, overlap=True)
    add(simulation, 0, [0] * 30, max_tokens=9)
    for _ in range(10):
        simulation.step()
    tip = simulation.scheduler.rows.sequences[0].tip
    assert len(tip.tokens) == tip.end == 30


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    simulation = Simulation(30, 1, 32, overlap=False)
    old, recent, new = [0] * 12, [1, 0] * 6, [1] * 12
    for index, prompt in enumerate([recent, old, recent, new]):
        add(simulation, index, prompt)
        simulation.drain()
    for index, (prompt, computed) in enumerate([(recent, 1), (old, 5)], start=4):
        before = simulation.scheduler.stats().computed_tokens
        add(simulation, index, prompt)
        simulation.drain()
        assert simulation.scheduler.stats().computed_tokens - before == computed


def test_an_urgent_request_takes_the_row_of_a_running_one():
    simulation = Simulation(64, 1, 16, overlap=True)
    add(simulation, 0, [0] * 4, max_tokens=30)
    add(simulation, 1, [0, 1], max_tokens=2)
    for _ in range(5):
        simulation.step()
    add(simulation, 2, [1] * 4, max_tokens=2, priority=-1)
    simulation.drain()
    assert list(simulation.finishes) == [2, 0, 1]
    assert simulation.scheduler.stats().preemptions == 1
