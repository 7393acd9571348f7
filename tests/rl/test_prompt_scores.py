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
