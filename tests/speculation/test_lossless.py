"""Drafts change speed, and nothing else."""

import json

import numpy as np
import pytest

from ramet import LLM, SamplingParams
from ramet.api.errors import InvalidInputError
from support.models import random_tokens

FEW = (3, 50, 51, 200)  # Outputs over so few tokens repeat themselves, so there is much to draft.
PROMPTS = [random_tokens(0, 70) + random_tokens(seed // 2, 5) for seed in range(10)]
SETTINGS = [
    {"temperature": 0},
    {"n": 3, "logprobs": 2},
    {"top_p": 0.9, "temperature": 0.7},
    {"frequency_penalty": 0.3, "presence_penalty": 0.5, "repetition_penalty": 1.2},
    {"min_tokens": 25, "stop_token_ids": [3], "logit_bias": {3: 3}},
]
PARAMS = [
    SamplingParams(
        max_tokens=40 + index, seed=index, detokenize=False, allowed_token_ids=FEW,
        **({"logprobs": 0} | SETTINGS[index % 5]),
    )
    for index in range(len(PROMPTS))
]  # fmt: skip
HORIZONS = [8, 3, None, 5, 8, 0, 1, 8, None, 2]
MIXED = [p.replace(speculation_horizon=k) for p, k in zip(PARAMS, HORIZONS, strict=True)]
SUFFIX = {"method": "suffix", "num_speculative_tokens": 8}


def start(folder, **options):
    defaults = {"device": "cpu", "kv_cache_tokens": 4096, "speculative_config": SUFFIX}
    return LLM(folder, **(defaults | options))


@pytest.fixture(scope="module")
def plain(tiny_folder):
    with start(tiny_folder, speculative_config=None) as llm:
        with pytest.raises(InvalidInputError, match="needs an engine with a speculative_config"):
            llm.generate(PROMPTS, MIXED)
        return llm.generate(PROMPTS, PARAMS)


def assert_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        for output, sample in zip(result.outputs, wanted.outputs, strict=True):
            assert (output.token_ids, output.finish_reason) == (
                sample.token_ids,
                sample.finish_reason,
            )
            np.testing.assert_allclose(output.token_logprobs, sample.token_logprobs, atol=1e-4)
            assert [*map(list, output.top_logprobs or [])] == [
                *map(list, sample.top_logprobs or [])
            ]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("overlap", "slots", "step_tokens"), [(False, 4096, 512), (True, 260, 24)])
def test_mixed_horizons_cold_and_warm(tiny_folder, plain, device, overlap, slots, step_tokens):
    options = {"kv_cache_tokens": slots, "max_num_batched_tokens": step_tokens, "device": device}
    with start(tiny_folder, async_scheduling=overlap, **options) as llm:
        assert_same(llm.generate(PROMPTS, MIXED), plain)
        cold = llm.stats()
        assert_same(llm.generate(PROMPTS, MIXED), plain)
        warm = llm.stats()
    assert 30 < cold.accepted_tokens < cold.draft_tokens - 30
    assert warm.accepted_tokens > 2 * cold.accepted_tokens
    assert (cold.preemptions > 0) == (slots == 260)
    assert warm.held_slots == 0


def test_drafts_cost_no_prefix_reuse(tiny_folder):
    with start(tiny_folder) as llm:
        [output] = llm.generate(PROMPTS[:1], MIXED[:1])[0].outputs
        [turn] = llm.generate([PROMPTS[0] + output.token_ids], MIXED[:1])
        assert llm.stats().accepted_tokens > 0
    assert turn.num_cached_tokens == len(PROMPTS[0]) + len(output.token_ids) - 1


def test_siblings_draft_for_each_other_only_under_one_salt(tiny_folder):
    params = SamplingParams(max_tokens=30, seed=0, speculation_horizon=8, detokenize=False)
    with start(tiny_folder) as llm:
        llm.generate(PROMPTS[:1], params)
        llm.generate(PROMPTS[:1], params, cache_salt="other")
        assert llm.stats().accepted_tokens < 3
        llm.generate(PROMPTS[:1], params)
        assert llm.stats().accepted_tokens > 22


def test_a_function_sets_horizons_and_the_log_agrees_with_stats(tiny_folder, plain, tmp_path):
    config = SUFFIX | {"horizon": lambda request, length: min(length, 2 + request.sample_index)}
    with start(tiny_folder, speculative_config=config, event_log=tmp_path / "log") as llm:
        assert_same(llm.generate(PROMPTS, PARAMS), plain)
        stats = llm.stats()
    events = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    plans = {event["epoch"]: event["plan"] for event in events if event["event"] == "schedule"}
    cuts = {event["epoch"]: event for event in events if event["event"] == "candidate_truncate"}
    assert list(plans) == list(range(stats.steps))
    for epoch, plan in plans.items():
        after = cuts.get(epoch, {}).get("after_k_histogram", {})
        horizons = sum(int(length) * count for length, count in after.items())
        assert plan["verified_positions"] == horizons + plan["decodes"]
    assert sum(plan["verified_positions"] for plan in plans.values()) == stats.verified_positions
    assert max(int(k) for cut in cuts.values() for k in cut["before_k_histogram"]) == 8
    assert max(int(k) for cut in cuts.values() for k in cut["after_k_histogram"]) == 4
