import pickle
from dataclasses import astuple

import numpy as np

from ramet import SamplingParams
from ramet.api.messages import EngineRequest, StepInput


def test_requests_cross_a_process_boundary_whole_and_a_shared_prompt_once():
    long, params = np.arange(10_000, dtype=np.int32), SamplingParams(n=8)
    requests = [EngineRequest(index, long, params, index, True, -1, "a") for index in range(8)]
    requests.append(EngineRequest(8, long[5:9], label_token_ids=long[:2], score_from=2))
    data = pickle.dumps(StepInput(requests, [3]))
    assert len(data) < 1.1 * long.nbytes
    arrived = pickle.loads(data)
    np.testing.assert_equal([*map(astuple, arrived.requests)], [*map(astuple, requests)])
    assert arrived.aborts == [3]
