import shutil

import pytest
import tokenizers
from transformers import PreTrainedTokenizerFast

from ramet import LLM


@pytest.fixture(scope="session")
def byte_folder(tiny_folder, tmp_path_factory):
    """The tiny model with one token for each byte, so that its samples split characters."""
    folder = shutil.copytree(tiny_folder, tmp_path_factory.mktemp("bytes") / "model")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({character: index for index, character in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    template = "{% for message in messages %}{{ message.role }}: {{ message.content }}{% endfor %}"
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template).save_pretrained(
        folder
    )
    return folder


@pytest.fixture(scope="session")
def byte_llm(byte_folder):
    with LLM(byte_folder, dtype="float32", device="cpu", kv_cache_tokens=8192) as llm:
        yield llm
