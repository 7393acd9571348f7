"""On a CPU, float32 engines keep a 16-bit checkpoint's matrices packed."""

import pytest
from safetensors.torch import save_file

from ramet import LLM
from ramet.kernels.cpu_linear import PackedMatrix
from support.kernels import needs_fbgemm
from support.policies import PARAMS, PROMPTS, assert_same, save_policies

pytestmark = needs_fbgemm


def in_16_bits(weights):
    return {name: weight.bfloat16() for name, weight in weights.items()}


@pytest.mark.parametrize("family", ["qwen2", "qwen3-yarn"])  # With biases, and with a tie.
def test_they_survive_updates_and_sleep(family, tmp_path, on_cpu, monkeypatch):
    policies = save_policies(family, tmp_path)
    old, wide = in_16_bits(policies.old_weights), policies.new_weights
    save_file(old, policies.old / "model.safetensors")
    # One part of a stacked matrix, whose other parts must stay.
    part = in_16_bits({name: wide[name] for name in wide if "1.self_attn.k_proj" in name})
    steps = [
        lambda llm: None,
        lambda llm: llm.update_weights(part),
        lambda llm: (llm.sleep(1), llm.wake_up()),
        lambda llm: llm.update_weights(wide),
        lambda llm: (llm.sleep(2), llm.wake_up(), llm.update_weights(old)),
    ]

    def run(pack):
        packed = []

        def counted(matrix):
            packed.append(fits := pack(matrix))
            return fits

        monkeypatch.setattr(PackedMatrix, "pack", counted)
        with LLM(policies.old, **on_cpu) as llm:
            results = [(step(llm), llm.generate(PROMPTS, PARAMS))[1] for step in steps]
        return results, sum(packed)

    results, packings = run(PackedMatrix.pack)
    for result, expected in zip(results, run(lambda self: False)[0], strict=True):
        assert_same(result, expected)
    assert packings == 9 * (len(steps) - 1)  # The float32 update alone does not fit.
