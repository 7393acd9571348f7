import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ramet.kernels import launch, linear
from ramet.kernels.quantization import FP8, Rows
from support.models import save_tiny_model

SCRIPT = Path(__file__).with_name("compile_for_card.py")


@pytest.mark.parametrize(
    ("name", "capability", "options", "kibibytes"),
    [
        ("qwen3-moe-mixed", 86, {"dtype": "bfloat16", "quantization": "int8"}, 99),
        ("qwen3", 89, {"dtype": "float32", "quantization": "int8"}, 99),
        (
            "qwen3-moe-mixed",
            89,
            {"dtype": "half", "quantization": "fp8", "kv_cache_dtype": "fp8"},
            99,
        ),
        ("qwen3-moe-mixed", 90, {"dtype": "bfloat16", "logprobs_mode": "processed_logprobs"}, 227),
        ("qwen3", 120, {"dtype": "bfloat16"}, 99),
    ],
    ids=["Ampere", "Ada", "Ada-fp8", "Hopper", "desktop-Blackwell"],
)
def test_kernels_compile_and_fit_in_shared_memory(tmp_path, name, capability, options, kibibytes):
    mlp = 17_408 if options.get("quantization") == "int8" else 96  # Its rows are rotated whole.
    sizes = {"head_dim": 128, "hidden_size": 1024, "intermediate_size": mlp}
    save_tiny_model(name, tmp_path, num_hidden_layers=2, **sizes)
    printed = subprocess.run(
        [sys.executable, SCRIPT, tmp_path, str(capability), json.dumps(options)],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        stdout=subprocess.PIPE,
        check=True,
    ).stdout
    shared_bytes = json.loads(printed)
    assert {"_attention_kernel", "_rotary_kernel", "_draw_kernel"} < set(shared_bytes)
    assert max(shared_bytes.values()) <= 1024 * kibibytes


@pytest.mark.parametrize(("generation", "written"), [(9, FP8), (10, torch.bfloat16)])
def test_only_hopper_has_room_for_tiles_that_write_fp8(monkeypatch, generation, written):
    def empty(rows):
        return Rows.empty(torch.empty(rows, device="meta"), 1024, FP8)

    outputs = []
    monkeypatch.setattr(launch, "uses_triton", lambda tensor: True)
    monkeypatch.setattr(launch, "generation", lambda device: generation)
    monkeypatch.setattr(linear, "convert", lambda x, dtype: Rows.empty(x, x.shape[1], dtype))
    monkeypatch.setattr(linear, "bulk_linear", lambda *given, **_: outputs.append(given[3]))
    result = linear.project_gated(empty(4096), linear.Linear(empty(6144), None, torch.bfloat16))
    assert [out.values.dtype for out in outputs] == [written]
    assert result.values.dtype == FP8
