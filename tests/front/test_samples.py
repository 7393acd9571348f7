import random

import numpy as np

from ramet.api.messages import EngineRequest, Finish, Tokens
from ramet.api.sampling import SamplingParams
from ramet.front.alternatives import as_dicts
from ramet.front.sample import Sample, whole_output


def test_a_sample_that_arrives_whole_equals_one_that_arrives_in_parts(byte_llm):
    rng, tokenizer = random.Random(0), byte_llm.intake.tokenizer
    for _ in range(300):
        finish = rng.choice([Finish.STOP, Finish.LENGTH, Finish.ABORT])
        ids = np.array(rng.choices(range(256), k=rng.randint(finish != Finish.ABORT, 6)), np.int32)
        params = SamplingParams(
            logprobs=rng.choice([None, 0]),
            detokenize=rng.random() < 0.8,
            include_stop_str_in_output=rng.random() < 0.5,
            stop_token_ids=rng.choice([[], ids[-1:].tolist()]),
        )
        tokens = Tokens(None, None, None, None, ids, -ids.astype(np.float32), None, "7")
        sample, cut = Sample(2, params, tokenizer), rng.randrange(max(len(ids), 1))
        sample.add(tokens, slice(0, cut), Finish.RUNNING, as_dicts)
        sample.add(tokens, slice(cut, len(ids)), finish, as_dicts)
        request = EngineRequest(0, ids, params, sample_index=2)
        assert whole_output(request, tokenizer, tokens, slice(0, len(ids)), finish) == sample.output
