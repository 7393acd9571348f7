import shutil

import pytest
from transformers import AutoTokenizer

from ramet import LLM
from support.models import Reference, save_tiny_model


def pytest_itemcollected(item):
    """Random weights give the labels no probability. Tests of that warning ask for it."""
    item.add_marker(pytest.mark.filterwarnings("ignore::ramet.rerank.RerankWarning"), append=False)


@pytest.fixture(scope="session")
def chat_folder(smol_folder, tmp_path_factory):
    """A tiny random model with SmolLM2's tokenizer and chat template, and a context of 512."""
    folder = save_tiny_model("qwen3", tmp_path_factory.mktemp("chat"), vocab_size=49_152)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(smol_folder / name, folder)
    return folder


@pytest.fixture(scope="session")
def chat_llm(chat_folder):
    with LLM(chat_folder, dtype="float32", device="cpu", kv_cache_tokens=8192) as llm:
        yield llm


@pytest.fixture(scope="session")
def chat_tokenizer(chat_folder):
    return AutoTokenizer.from_pretrained(chat_folder)


@pytest.fixture(scope="session")
def chat_reference(chat_folder):
    return Reference(chat_folder)
