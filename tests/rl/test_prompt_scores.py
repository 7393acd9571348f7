import itertools

import numpy as np

from ramet import LLM
from support.models import Reference
from support.policies import PARAMS, PROMPTS, run_with_interlude


def test_a_prompt_that_an_update_interrupts_is_scored_again(policies, on_cpu):
    with LLM(policies.old, max_num_batched_tokens=8, **on_cpu) as llm:
        params = PARAMS.replace(prompt_logprobs=1)
        [result] = run_with_interlude(
            llm, PROMPTS[:1], params, lambda: llm.update_weights(policies.new)
        )
    expected = Reference(policies.new).logprobs_of(PROMPTS[0])
    np.testing.assert_allclose(result.prompt_logprobs[1:], expected, atol=1e-3)
    assert len(result.prompt_top_logprobs) == len(PROMPTS[0])


def test_a_pause_beside_drafts_loses_no_scores(policies, on_cpu):
    options = {"max_num_batched_tokens": 8, "async_scheduling": True}
    horizons = itertools.cycle([0, 1])  # A step without drafts stays in flight.
    drafts = {"method": "suffix", "horizon": lambda request, length: next(horizons)}
    with LLM(policies.old, speculative_config=drafts, **options, **on_cpu) as llm:
        repeating = PARAMS.replace(max_tokens=40, allowed_token_ids=[3])
        scoring = llm.intake.generate(PROMPTS[:1], PARAMS.replace(prompt_logprobs=0))
        jobs = iter([[llm.intake.generate([[3] * 4], repeating)], [], [], [], [scoring]])

        def feed(idle):
            llm._engine.pause()  # With no step between, as a step loop may get the two.
            llm._engine.resume()
            return None if scoring.done else next(jobs, [])

        llm.run(feed)
        assert llm.stats().draft_tokens
    expected = Reference(policies.old).logprobs_of(PROMPTS[0])
    np.testing.assert_allclose(scoring.result()[0].prompt_logprobs[1:], expected, atol=1e-3)
