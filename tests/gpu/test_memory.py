"""These read the whole card's free memory, so they need the card to themselves."""

import gc

import pytest
import torch

from ramet import LLM, SamplingParams
from ramet.api.errors import ModelError
from support.models import random_tokens, save_tiny_model

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_model(
        "qwen3", tmp_path_factory.mktemp("wide"), vocab_size=151_936, hidden_size=256,
        intermediate_size=12_288, head_dim=128, num_attention_heads=32, num_key_value_heads=8,
        max_position_embeddings=32_768,
    )  # fmt: skip


def free_bytes():
    gc.collect()
    return torch.cuda.mem_get_info()[0]


@pytest.mark.parametrize("eager", [False, True])
def test_the_heaviest_requests_stay_within_the_share(folder, eager):
    heavy = SamplingParams(
        n=1024, max_tokens=3, top_p=0.9, presence_penalty=1, logit_bias={1: 1}, logprobs=20,
        prompt_logprobs=20, detokenize=False,
    )  # fmt: skip
    torch.cuda.empty_cache()
    before, total = free_bytes(), torch.cuda.mem_get_info()[1]
    with LLM(folder, dtype="bfloat16", gpu_memory_utilization=0.4, enforce_eager=eager) as llm:
        llm.generate([random_tokens(0, 20_000), random_tokens(1, 10)], heavy)
        used = before - free_bytes()
    print(f"used {used / total:.4f} of the card, and kept {(before - free_bytes()) / total:.4f}")
    assert 0.35 * total < used <= 0.4 * total
    assert before - free_bytes() < 0.05 * used


def test_what_others_hold_is_not_charged_to_the_engine(folder):
    def slots():
        with LLM(folder, dtype="bfloat16", gpu_memory_utilization=0.3, enforce_eager=True) as llm:
            return llm.limits.kv_cache_tokens

    alone = slots()
    held = torch.empty(free_bytes() // 2, dtype=torch.uint8, device="cuda")
    assert slots() == alone
    with pytest.raises(ModelError, match="is free"):
        LLM(folder, gpu_memory_utilization=0.9)
    del held
