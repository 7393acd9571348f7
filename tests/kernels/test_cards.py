import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.models import save_tiny_model

SCRIPT = Path(__file__).with_name("compile_for_card.py")


@pytest.mark.parametrize(
    ("capability", "dtype", "kibibytes"),
    [(86, "bfloat16", 99), (89, "float32", 99), (90, "bfloat16", 227)],
    ids=["Ampere", "Ada", "Hopper"],
)
def test_kernels_compile_and_fit_in_shared_memory(tmp_path, capability, dtype, kibibytes):
    save_tiny_model("qwen3", tmp_path, head_dim=128, hidden_size=1024, num_hidden_layers=2)
    printed = subprocess.run(
        [sys.executable, SCRIPT, tmp_path, str(capability), dtype],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        stdout=subprocess.PIPE,
        check=True,
    ).stdout
    shared_bytes = json.loads(printed)
    assert {"_attention_kernel", "_rotary_kernel", "_draw_kernel"} < set(shared_bytes)
    assert max(shared_bytes.values()) <= 1024 * kibibytes
