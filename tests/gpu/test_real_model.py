import pytest

import rescoring
from ramet import LLM, SamplingParams

pytestmark = pytest.mark.gpu

SYSTEM = "You are a patient teacher who explains things with one everyday example. " * 12
TOPICS = ["tides", "inflation", "recursion", "photosynthesis", "vaccines", "prime numbers"]


@pytest.mark.parametrize("fp8", [False, True])
def test_graphs_and_overlap_are_as_accurate_as_transformers(smol_folder, fp8):
    chats = [
        [{"role": "system", "content": SYSTEM}, {"role": "user", "content": f"Explain {topic}."}]
        for topic in TOPICS
    ]
    params = SamplingParams(n=8, max_tokens=160, logprobs=0, seed=0)
    options = {"quantization": "fp8", "kv_cache_dtype": "fp8"} if fp8 else {}
    with LLM(smol_folder, dtype="bfloat16", kv_cache_tokens=200_000, **options) as llm:
        runs = {
            "batch": llm.chat(chats, params),
            "alone": [llm.chat(chat, params.replace(n=1))[0] for chat in chats],
        }
        question = [{"role": "user", "content": "What is the capital of France?"}]
        [answer] = llm.chat(question, SamplingParams(temperature=0, max_tokens=12))
        assert llm.stats().cached_tokens > 40 * 150
    assert "Paris" in answer.outputs[0].text
    groups = {
        name: [
            rescoring.Sample(result.prompt_token_ids, output.token_logprobs, output.token_ids)
            for result in results
            for output in result.outputs
        ]
        for name, results in runs.items()
    }
    errors = rescoring.compare(smol_folder, groups, fp8)
    print(errors)
    assert all(map(rescoring.agrees, errors.values()))
