"""On a CPU, float32 engines keep a 16-bit checkpoint's matrices packed."""

import pytest
import torch
from safetensors.torch import save_file

from ramet import LLM
from ramet.kernels.cpu_linear import pack
from ramet.runner import host_weights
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
        lambda llm: (
            llm.update_weights(old),
            llm.update_weights(part),
            llm.sleep(1),
            llm.wake_up(),
        ),
        lambda llm: llm.update_weights({name: wide[name] for name in part}),
        lambda llm: llm.update_weights(wide),
        lambda llm: (llm.sleep(2), llm.wake_up(), llm.update_weights(old)),
    ]

    def run(packer):
        packed = []
        monkeypatch.setattr(torch, "get_num_threads", lambda: 3)

        def counted(matrix):
            packed.append(fits := packer(matrix))
            return fits

        monkeypatch.setattr(host_weights, "pack", counted)
        with LLM(policies.old, **on_cpu) as llm:
            results = [(step(llm), llm.generate(PROMPTS, PARAMS))[1] for step in steps]
        return results, sum(map(bool, packed))

    results, packings = run(pack)
    for result, expected in zip(results, run(lambda matrix: None)[0], strict=True):
        assert_same(result, expected)
    assert packings == 9 + 1 + 9 + 0 + 0 + 9  # After each step. Float32 values do not fit.


def test_an_interrupted_packing_is_taken_up_again(tmp_path, on_cpu, monkeypatch):
    policies = save_policies("qwen3", tmp_path)
    weights, calls = in_16_bits(policies.new_weights), iter(range(3))

    def interrupted(matrix):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return pack(matrix)

    with LLM(policies.old, **on_cpu) as llm:
        llm.update_weights(weights)
        expected = llm.generate(PROMPTS, PARAMS)
        llm.update_weights(in_16_bits(policies.old_weights))
        llm.generate(PROMPTS, PARAMS)
        llm.update_weights(weights)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(host_weights, "pack", interrupted)
            patch.setattr(host_weights, "MOST_THREADS", 1)
            llm.generate(PROMPTS, PARAMS)
        assert_same(llm.generate(PROMPTS, PARAMS), expected)
