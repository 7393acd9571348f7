import openai
import pytest

from ramet import LLM
from support.servers import Server, save_chat_model


@pytest.fixture(scope="session")
def chat_folder(smol_folder, tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("chat"), smol_folder)


@pytest.fixture(scope="session")
def server(chat_folder, tmp_path_factory):
    flags = [
        *("--served-model-name", "tiny", "--served-model-name", "org/alias", "--enable-control"),
        *("--kv-cache-tokens", 1024, "--max-queue-length", 600, "--max-n", 64),
        *("--max-documents", 50, "--max-body-bytes", 200_000),
        *("--speculative-config", '{"method": "suffix"}'),
    ]
    log = tmp_path_factory.mktemp("server") / "log"
    with Server(chat_folder, log, *flags, key="sesame") as running:
        yield running.wait_ready()
        assert "Traceback" not in running.log and " ERROR " not in running.log, running.log


@pytest.fixture(scope="session")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.key, max_retries=0) as opened:
        yield opened


@pytest.fixture(scope="session")
def llm(chat_folder):
    """What the server's answers are compared with."""
    with LLM(chat_folder, dtype="float32", device="cpu", kv_cache_tokens=4096) as loaded:
        yield loaded
