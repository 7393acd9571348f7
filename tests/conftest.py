import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Read when Triton is first imported.

from ramet.kernels import launch
from ramet.models.checkpoint import locate
from support.interpreter import keep_comparisons_boolean, patch_once_a_launch
from support.models import save_tiny_model


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A random Qwen3 with 256 tokens, a context of 512 and no tokenizer."""
    return save_tiny_model("qwen3", tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def smol_folder():
    """Set RAMET_TEST_MODEL to a copy of this model where the Hub is out of reach."""
    return locate(os.environ.get("RAMET_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct"))


@pytest.fixture
def triton_device(monkeypatch):
    """Where Triton kernels run: on the GPU, or else on the CPU under Triton's interpreter."""
    if torch.cuda.is_available():
        return torch.device("cuda", 0)
    monkeypatch.setattr(launch, "uses_triton", lambda tensor: True)
    patch_once_a_launch(monkeypatch)
    keep_comparisons_boolean(monkeypatch)
    return torch.device("cpu")
