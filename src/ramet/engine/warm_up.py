"""Requests that take every path through the runner once, so that no user waits for a compiler."""

import numpy as np

from ramet.api.messages import EngineRequest
from ramet.api.sampling import SamplingParams


def warm_up_rounds(max_model_len: int) -> list[EngineRequest]:
    """To be run one at a time: a step takes the most general path that any of its rows needs."""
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
