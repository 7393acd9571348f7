import cProfile
import pstats

import pytest

from ramet.api.errors import InvalidInputError
from ramet.api.fairness import FairnessOptions, PrefillShare
from ramet.api.messages import Finish
from support.clock import Clocked, prefill_share

POLICIES = ["round-robin", "decode-aware", "shortest-first"]


def contended(documents=6, **settings):
    clock = Clocked(**settings)
    clock.start_decodes(16)
    for _ in range(documents):
        clock.add(32_000)
    return clock


@pytest.mark.parametrize("lanes", [None, 4])
@pytest.mark.parametrize("share", [0.2, 0.5, 0.8])
def test_a_fixed_share_is_met_inside_mixed_steps(share, lanes):
    steps = contended(prefill_compute_share=share, max_parallel_prefills=lanes).run(200)
    assert all(step.decodes == 16 and step.chunks for step in steps)
    assert prefill_share(steps) == pytest.approx(share, abs=0.05)
    assert max(step.seconds / step.decodes_alone for step in steps[10:]) < 1.25 / (1 - share)


def test_a_small_share_is_met_beside_many_decodes():
    clock = Clocked(prefill_compute_share=0.2, rows=600)
    clock.start_decodes(512)
    clock.add(32_000)
    assert prefill_share(clock.run(100)) == pytest.approx(0.2, abs=0.03)


def test_chunks_shrink_as_the_context_grows():
    steps = contended(documents=1, prefill_compute_share=0.75).run(100)
    chunks = [sum(step.chunks.values()) for step in steps if step.chunks]
    assert chunks[-3] < 0.6 * chunks[6]


def test_without_decodes_prefill_has_the_whole_step():
    clock = Clocked(prefill_compute_share=0.2)
    document = clock.add(5000)
    assert [step.chunks[document] for step in clock.run(3)] == [2048, 2048, 904]


def test_time_without_contention_earns_no_credit():
    clock = contended(documents=1, prefill_compute_share=0.5)
    assert not clock.run(1500)[-1000].chunks
    clock.add(32_000)
    assert prefill_share(clock.run(4)) == pytest.approx(0.5, abs=0.05)


def test_a_share_changes_live_and_can_be_turned_off():
    clock = contended(prefill_compute_share=0.2)
    clock.run(50)
    clock.scheduler.compute.configure(PrefillShare(prefill_compute_share=0.7))
    assert prefill_share(clock.run(50)) == pytest.approx(0.7, abs=0.05)
    clock.scheduler.compute.configure(PrefillShare())
    assert sum(clock.step().chunks.values()) == 2048 - 16
    assert clock.scheduler.fairness().effective_prefill_compute_share is None


@pytest.mark.parametrize(("half_life", "seconds"), [(None, 2.0), ("responsive", 0.5), (1.0, 1.0)])
def test_auto_follows_pressure_with_its_half_life(half_life, seconds):
    clock = Clocked(prefill_compute_share="auto", prefill_compute_half_life=half_life)
    status = clock.scheduler.fairness
    assert status().effective_prefill_compute_share == 0.4
    clock.start_decodes(16)

    def distance_left_after_a_half_life(goal):
        before, until = status().effective_prefill_compute_share, clock.now + seconds
        while clock.now < until:
            clock.step()
        return (status().effective_prefill_compute_share - goal) / (before - goal)

    # Many short prompts soon wait far longer than they need.
    backlog = [clock.add(200) for _ in range(3000)]
    clock.run(20)
    assert distance_left_after_a_half_life(0.8) == pytest.approx(0.5, abs=0.03)
    assert status().prefill_pressure > status().decode_pressure

    # Prompts that have only just arrived are under less pressure than the decodes that they slow.
    for request_id in backlog:
        clock.scheduler.end(request_id, Finish.ABORT)
    before, until = status().effective_prefill_compute_share, clock.now + seconds
    while clock.now < until:
        document = clock.add(32_000)
        clock.run(3)
        clock.scheduler.end(document, Finish.ABORT)
    assert (status().effective_prefill_compute_share - 0.2) / (before - 0.2) == pytest.approx(
        0.5, abs=0.08
    )


def test_lanes_bound_a_step_and_pass_on_unused_tokens():
    clock = Clocked(step_tokens=900, max_parallel_prefills=3)
    a, short, b, c = (clock.add(length) for length in (5000, 100, 6000, 7000))
    assert clock.step().chunks == {short: 100, a: 400, b: 400}
    assert clock.step().chunks == {a: 300, b: 300, c: 300}


def test_lanes_go_by_priority_then_to_the_least_recently_served():
    clock = Clocked(step_tokens=200, max_parallel_prefills=2)
    a, b, c = (clock.add(5000) for _ in range(3))
    assert [set(step.chunks) for step in clock.run(3)] == [{a, b}, {c, a}, {b, c}]
    urgent = clock.add(5000, priority=-1)
    assert all(urgent in step.chunks for step in clock.run(4))


def test_one_lane_is_first_come_first_served():
    clock = Clocked(step_tokens=200, max_parallel_prefills=1)
    long, short = clock.add(300), clock.add(10)
    assert [step.chunks for step in clock.run(3)] == [{long: 200}, {long: 100}, {short: 10}]


def test_a_prompt_without_room_gives_up_its_lane_and_lanes_do_not_deadlock():
    clock = Clocked(step_tokens=200, slots=1500, max_parallel_prefills=4)
    first, *_ = (clock.add(1000) for _ in range(4))
    assert clock.step().chunks == {first: 200}
    clock.run(30)
    assert len(clock.token_times) == 4
    assert clock.scheduler.stats().preemptions == 0


@pytest.mark.parametrize(("decodes", "refills"), [(1, True), (2, False)])
def test_decode_aware_refills_below_its_target(decodes, refills):
    clock = Clocked(step_tokens=200, max_parallel_prefills=2, prefill_policy="decode-aware")
    clock.start_decodes(decodes)
    for _ in range(8):
        clock.add(5000)
    nearest = clock.add(300)
    assert [nearest in step.chunks for step in clock.run(3)] == [refills] * 3


def test_shortest_first_goes_by_what_remains():
    clock = Clocked(step_tokens=200, prefill_policy="shortest-first")
    long = clock.add(1000)
    clock.run(2)
    longer_than_the_rest, short = clock.add(700), clock.add(50)
    assert [step.chunks for step in clock.run(4)] == [
        {short: 50, long: 150},
        {long: 200},
        {long: 200},
        {long: 50, longer_than_the_rest: 150},
    ]


def test_shortest_first_starves_no_long_prompt():
    clock = Clocked(step_tokens=200, prefill_policy="shortest-first")
    long = clock.add(2000)
    for _ in range(150):
        for _ in range(3):  # More than the device can ever serve.
            clock.add(100)
        clock.step()
    assert clock.token_times[long]


def test_shortest_first_starves_no_prompt_of_a_row():
    clock = Clocked(rows=4, prefill_policy="shortest-first")
    for step in range(2000):
        if step == 10:
            long = clock.add(500)
        while clock.scheduler.stats().waiting_requests < 5:
            clock.add(20, max_tokens=5, token=0)
        clock.step()
    assert clock.token_times[long]


def test_a_burst_of_overdue_prompts_does_not_hold_up_chat():
    clock = contended(documents=0, prefill_compute_share=0.75, prefill_policy="shortest-first")
    for _ in range(300):
        clock.add(1000)
    for _ in range(30):
        chat = clock.add(100)
        clock.run(5)
        assert clock.token_times[chat]


@pytest.mark.parametrize("policy", POLICIES)
def test_planning_does_not_scan_the_backlog(policy):
    def calls_in_ten_steps(waiting):
        clock = Clocked(
            prefill_compute_share="auto", max_parallel_prefills=4, prefill_policy=policy
        )
        clock.start_decodes(8)
        for _ in range(waiting):
            clock.add(500)
        with cProfile.Profile() as profile:
            clock.run(10)
        return pstats.Stats(profile).total_calls

    assert calls_in_ten_steps(10_000) < 1.1 * calls_in_ten_steps(100)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"prefill_compute_share": 1}, "strictly between 0 and 1"),
        ({"prefill_compute_share": float("nan")}, "strictly between 0 and 1"),
        (
            {"prefill_compute_share": 0.5, "prefill_compute_half_life": 1},
            "needs prefill_compute_share",
        ),
        ({"prefill_compute_share": "auto", "prefill_compute_half_life": "inf"}, "finite"),
        ({"max_parallel_prefills": 0}, "positive integer or auto"),
        ({"decode_refill_target": 2}, "needs prefill_policy=decode-aware"),
    ],
)
def test_bad_settings_are_refused(settings, cause):
    with pytest.raises(InvalidInputError, match=cause):
        FairnessOptions(**settings)
