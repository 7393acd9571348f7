import pickle

from ramet import LLM, SamplingParams
from ramet.rollout.packing import as_bytes, pack, unpack


def test_results_come_back_equal(policy_folder):
    params = SamplingParams(n=2, max_tokens=3, logprobs=2, prompt_logprobs=1, seed=0)
    prompts, each = ["w5 w6", "w5 w6 w7", [5]], [params, params.replace(n=1, logprobs=None), params]
    with LLM(policy_folder, device="cpu", kv_cache_tokens=256, enable_prefix_caching=False) as llm:
        results = llm.generate(prompts, each)
        job = llm.intake.generate(prompts, each)
        job.read_alternatives, batches = as_bytes, iter([[job]])
        llm.run(lambda idle: next(batches, None))
    returned = unpack(pickle.loads(pickle.dumps(pack(job.result()))))
    assert returned == results
    assert returned[0].outputs[0].weight_versions[0].version == "0"
    assert unpack(pack([])) == []
