import pytest

import rescoring
from ramet import LLM
from support.models import random_tokens, save_tiny_model

pytestmark = pytest.mark.gpu

# Each takes other tiles, or another library call, for some product.
STEP_TOKENS = (12, 30, 60, 100, 180, 250, 300, 480, 1100, 4200)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("width", [1024, 4096])
def test_a_step_of_any_size_is_as_accurate_as_transformers(tmp_path, width, fp8):
    save_tiny_model(
        "qwen3", tmp_path, spread=0.02, hidden_size=width, intermediate_size=3 * width,
        head_dim=128, num_attention_heads=16, num_key_value_heads=8, num_hidden_layers=2,
        max_position_embeddings=8192, dtype="bfloat16",
    )  # fmt: skip
    options = {"quantization": "fp8", "kv_cache_dtype": "fp8"} if fp8 else {}
    groups = {}
    with LLM(tmp_path, kv_cache_tokens=10_000, max_num_batched_tokens=4608, **options) as llm:
        for size in STEP_TOKENS:
            groups[size] = []
            for seed in range(1 + 1000 // size):
                first, *rest = random_tokens(1000 * size + seed, size + 1)
                [logprobs] = llm.score_continuations([[first]], [rest])
                groups[size].append(rescoring.Sample([first], logprobs, rest))
    errors = rescoring.compare(tmp_path, groups, fp8)
    assert all(map(rescoring.agrees, errors.values())), errors
