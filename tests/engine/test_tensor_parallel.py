import numpy as np
import psutil
import pytest

from ramet import LLM, SamplingParams
from ramet.api.errors import EngineError, InvalidInputError
from support.models import Reference, random_tokens, save_tiny_model

PROMPTS = [random_tokens(0, 70) + random_tokens(seed, 9) for seed in (1, 2)]
PARAMS = SamplingParams(n=2, max_tokens=12, logprobs=0, presence_penalty=0.5, detokenize=False)


def other_ranks():
    children = psutil.Process().children()
    return [
        child
        for child in children
        if child.status() != "zombie" and "rank_worker" in " ".join(child.cmdline())
    ]


@pytest.mark.parametrize("name", ["llama-biases", "mistral"])  # Mistral's one KV head is on both.
def test_two_ranks_match_transformers_and_a_dead_rank_is_an_error(name, tmp_path):
    reference = Reference(save_tiny_model(name, tmp_path))
    with LLM(tmp_path, device="cpu", tensor_parallel_size=2, async_scheduling=True) as llm:
        for result in llm.generate(PROMPTS, PARAMS):
            for output in result.outputs:
                expected = reference.output_logprobs(result.prompt_token_ids, output.token_ids)
                np.testing.assert_allclose(output.token_logprobs, expected, atol=1e-3)
        [rank] = other_ranks()
        if name == "mistral":
            rank.kill()
            with pytest.raises(EngineError, match="rank failed or died"):
                llm.generate(PROMPTS, PARAMS)
    assert not other_ranks()


def test_ranks_on_one_machine_listen_only_on_loopback(tiny_folder, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "elsewhere0")  # Gloo's own choice would fail.
    with LLM(tiny_folder, device="cpu", tensor_parallel_size=2):
        sockets = other_ranks()[0].net_connections("tcp")
        assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}


def test_a_model_that_does_not_split_is_refused(tiny_folder):
    with pytest.raises(InvalidInputError, match="cannot split 4 attention heads"):
        LLM(tiny_folder, device="cpu", tensor_parallel_size=3)
