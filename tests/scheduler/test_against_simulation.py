import random
from collections import Counter

import numpy as np
import pytest

from ramet.api.messages import EngineRequest, Finish
from ramet.api.sampling import SamplingParams
from support.simulation import Simulation, logprob, next_token


def random_request(rng, request_id, earlier, slots):
    stem = rng.choice(earlier)[: rng.randint(0, slots)] if earlier else []
    prompt = (stem + rng.choices([0, 1], k=rng.choice([0, 0, 1, 3, 12])))[: slots - 1] or [1]
    earlier.append(prompt)
    request = EngineRequest(
        request_id,
        np.array(prompt, np.int32),
        sample_index=rng.randrange(3),
        stream=rng.random() < 0.5,
        priority=rng.choice([0, 0, 0, -1, 1]),
        cache_salt=rng.choice([None, None, None, "tenant"]),
    )
    kind = rng.choice(["generate"] * 4 + ["labels", "score", "generate and score"])
    if "score" in kind and len(prompt) > 1:
        request.score_from = rng.randint(1, len(prompt) - 1)
    if "generate" in kind:
        request.params = SamplingParams(
            max_tokens=rng.choice([1, 2, 9, 20, None]), stop_token_ids=rng.choice([[], [], [], [1]])
        )
    elif request.score_from is None:
        request.label_token_ids = np.array([1, 0])
    return request


def run_alone(request, context_length):
    """The tokens, scores and ending that a request must get, whatever else is going on."""
    prompt = request.prompt.tolist()
    scores = [logprob(prompt[:i], prompt[i]) for i in range(request.score_from or 999, len(prompt))]
    if request.label_token_ids is not None:
        scores = [logprob(prompt, label) for label in request.label_token_ids]
    output = []
    while request.params and len(prompt + output) < context_length:
        output.append(next_token(prompt + output, request.sample_index))
        if output[-1] in request.params.stop_token_ids:
            return output, scores, Finish.STOP
        if len(output) == request.params.max_tokens:
            break
    return output, scores, Finish.LENGTH


def play(seed):
    rng = random.Random(seed)
    slots, rows = rng.choice([8, 24, 40, 64]), rng.choice([1, 3, 8])
    simulation = Simulation(
        slots,
        rows,
        rows + rng.choice([0, 3, 30]),
        overlap=rng.random() < 0.7,
        sharing=rng.random() < 0.9,
        prefill_compute_share=rng.choice([None, None, 0.01, 0.5, "auto"]),
        max_parallel_prefills=rng.choice([None, None, 1, "auto"]),
        prefill_policy=rng.choice(["round-robin", "decode-aware", "shortest-first"]),
    )
    requests, prompts, aborted = [], [], set()
    for _ in range(50):
        for _ in range(rng.choice([0, 0, 0, 1, 4])):
            requests.append(random_request(rng, len(requests), prompts, slots))
            simulation.scheduler.add(requests[-1])
        if requests and rng.random() < 0.2:
            aborted.add(victim := rng.randrange(len(requests)))
            simulation.scheduler.end(victim, Finish.ABORT)
        if rng.random() < 0.03:
            simulation.reset_prefix_cache()
        drafting = not simulation.in_flight and rng.random() < 0.8
        simulation.step(simulation.draft(rng) if drafting else None)
    simulation.drain()

    for index, request in enumerate(requests):
        tokens, scores, finish = run_alone(request, slots)
        got = simulation.tokens[index], simulation.scores[index], simulation.finishes[index]
        if got[2] == Finish.ABORT:
            assert index in aborted
            assert got[:2] == (tokens[: len(got[0])], scores[: len(got[1])])
        else:
            assert got == (tokens, scores, finish)
    stats = simulation.scheduler.stats()
    assert stats.held_slots == stats.running_requests == stats.waiting_requests == 0
    assert simulation.scheduler.fairness().local_prefill_backlog_tokens == 0
    simulation.reset_prefix_cache()
    assert simulation.scheduler.stats().free_slots == slots
    return Counter(
        preemptions=stats.preemptions,
        accepted=stats.accepted_tokens,
        rejected=stats.draft_tokens - stats.accepted_tokens,
        cached=stats.cached_tokens,
        spans=simulation.spans_seen,
        aborts=[*simulation.finishes.values()].count(Finish.ABORT),
    )


@pytest.mark.parametrize("first_seed", range(0, 200, 50))
def test_any_history_gives_each_request_what_it_gets_alone(first_seed):
    seen = sum((play(seed) for seed in range(first_seed, first_seed + 50)), Counter())
    assert (
        min(
            seen[event]
            for event in ("preemptions", "cached", "spans", "aborts", "accepted", "rejected")
        )
        > 50
    )
