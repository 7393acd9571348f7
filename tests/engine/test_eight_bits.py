import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from ramet import LLM
from ramet.api.errors import ModelError
from ramet.models import decoder
from support.models import Reference, random_tokens, rope, save_tiny_model

TOKENS = random_tokens(0, 100)
EIGHT_BITS = [{"quantization": "int8"}, {"quantization": "fp8"}, {"kv_cache_dtype": "fp8"}]


def logprobs(folder, device="cpu", **options):
    with LLM(
        folder, device=device, kv_cache_tokens=512, max_num_batched_tokens=64, **options
    ) as llm:
        return llm.score_continuations([TOKENS[:1]], [TOKENS[1:]])[0]


def mean_error(folder, **options):
    return np.abs(logprobs(folder, **options) - Reference(folder).logprobs_of(TOKENS)).mean()


@pytest.mark.parametrize("options", EIGHT_BITS, ids=str)
def test_eight_bits_round_and_no_more(tiny_folder, options):
    assert 1e-3 < mean_error(tiny_folder, **options) < 0.3


@pytest.mark.gpu
@pytest.mark.parametrize("options", EIGHT_BITS, ids=str)
def test_a_gpu_computes_what_a_cpu_does(tiny_folder, options):
    difference = logprobs(tiny_folder, "cuda", **options) - logprobs(tiny_folder, **options)
    assert np.abs(difference).mean() < 0.5 * mean_error(tiny_folder, **options)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_large_key_biases_do_not_ruin_an_fp8_cache(tmp_path, monkeypatch, device):
    """As in Qwen2.5: hundreds, in channels that RoPE turns slowly, and beyond FP8's range."""
    save_tiny_model("qwen2", tmp_path, **rope(rope_theta=1e6))
    usual = mean_error(tmp_path, kv_cache_dtype="fp8", device=device)
    weights = load_file(tmp_path / "model.safetensors")
    for name in weights:
        if name.endswith("k_proj.bias"):
            weights[name] = weights[name].clone()
            weights[name].view(-1, 8)[:, 7] = 600
    save_file(weights, tmp_path / "edited", metadata={"format": "pt"})
    (tmp_path / "edited").replace(tmp_path / "model.safetensors")
    assert mean_error(tmp_path, kv_cache_dtype="fp8", device=device) < 1.5 * usual
    monkeypatch.setattr(decoder, "STEADY_POSITIONS", 10**12)  # Scales alone are not enough.
    assert mean_error(tmp_path, kv_cache_dtype="fp8", device=device) > 2 * usual


def test_widths_that_cannot_be_quantised_are_refused(tmp_path):
    save_tiny_model("llama", tmp_path)
    with pytest.raises(ModelError, match="multiples of 16"):
        LLM(tmp_path, device="cpu", quantization="int8")
