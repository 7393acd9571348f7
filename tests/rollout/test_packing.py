import pickle

from ramet import LLM, SamplingParams
from ramet.rollout.packing import pack, unpack


def test_results_come_back_equal(policy_folder):
    params = SamplingParams(n=2, max_tokens=3, logprobs=2, prompt_logprobs=1)
    with LLM(policy_folder, device="cpu", kv_cache_tokens=256) as llm:
        results = llm.generate(["w5 w6", "w5 w6 w7"], params)
    returned = unpack(pickle.loads(pickle.dumps(pack(results))))
    assert returned == results
    assert returned[0].outputs[0].weight_versions[0].version == "0"
