import pytest
import transformers

from support.models import save_tiny_model


@pytest.fixture(scope="session")
def text_folder(smol_folder, tmp_path_factory):
    """A random model with SmolLM2's tokenizer."""
    folder = tmp_path_factory.mktemp("text")
    tokenizer = transformers.AutoTokenizer.from_pretrained(smol_folder)
    tokenizer.save_pretrained(folder)
    shape = {"vocab_size": len(tokenizer), "hidden_size": 16, "num_hidden_layers": 1}
    return save_tiny_model("qwen3", folder, eos_token_id=tokenizer.eos_token_id, **shape)
