"""Requests that an engine runs on a GPU before it takes any user's."""

import numpy as np

from ramet.api.messages import EngineRequest
from ramet.api.sampling import SamplingParams


def warm_up_rounds(max_model_len: int) -> list[EngineRequest]:
    """Run one at a time, these take every path through the runner, so all is compiled."""
    if max_model_len < 3:
        return []
    prompt = np.zeros(2, np.int32)
    everything = SamplingParams(
        max_tokens=2, min_tokens=1, top_k=1, top_p=0.5, presence_penalty=1, logprobs=1,
        logit_bias={0: 1}, allowed_token_ids=(0,),
    )  # fmt: skip
    return [
        EngineRequest(0, prompt, SamplingParams(max_tokens=2)),
        EngineRequest(1, prompt, everything, score_from=1, score_alternatives=1),
    ]


def calibration_rounds(max_model_len: int) -> list[EngineRequest]:
    """Prompts of many lengths and a few decodes after each, for the cost model to start from."""
    lengths = [
        length for length in (8, 48, 100, 200, 400, 800, 8192) if length + 4 <= max_model_len
    ]
    params = SamplingParams(max_tokens=4, ignore_eos=True)
    return [
        EngineRequest(index, np.zeros(length, np.int32), params, cache_salt=str(index))
        for index, length in enumerate(lengths)
    ]
