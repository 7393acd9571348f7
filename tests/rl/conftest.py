import pytest

from ramet import LLM
from support.policies import PARAMS, PROMPTS, save_policies


@pytest.fixture(scope="session")
def policies(tmp_path_factory):
    return save_policies("qwen3", tmp_path_factory.mktemp("policies"))


@pytest.fixture(scope="session")
def on_cpu():
    return {"device": "cpu", "dtype": "float32", "kv_cache_tokens": 2048}


@pytest.fixture(scope="session")
def fresh(policies, on_cpu):
    """What engines that were loaded with the old and with the new weights generate."""
    results = {}
    for age in ("old", "new"):
        with LLM(getattr(policies, age), **on_cpu) as llm:
            results[age] = llm.generate(PROMPTS, PARAMS)
    return results


@pytest.fixture(scope="session")
def tied_policies(tmp_path_factory):
    return save_policies("qwen3-yarn", tmp_path_factory.mktemp("tied"))
