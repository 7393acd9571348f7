"""The collector's settings are the caller's again once an engine is idle."""

import asyncio
import gc
import subprocess
import sys

import pytest

from ramet import AsyncLLM, InvalidInputError, SamplingParams
from ramet.front.garbage import fewer_full_collections

SHORT = SamplingParams(max_tokens=2)


@pytest.fixture(autouse=True)
def own_thresholds():
    usual = gc.get_threshold()
    gc.set_threshold(701, 11, 12)
    yield
    gc.set_threshold(*usual)


def test_a_call_restores_them_however_it_ends(byte_llm):
    during = []
    byte_llm.run(lambda idle: during.append(gc.get_threshold()))
    byte_llm.generate("a", SHORT)
    with pytest.raises(InvalidInputError):
        byte_llm.generate("", SHORT)
    assert during[0][::2] == (701, 12) and during[0][1] > 11
    assert gc.get_threshold() == (701, 11, 12)


async def threshold_after_the_first_of_two(llm):
    first, second = (llm.stream("a", SHORT) for _ in range(2))
    await anext(first), await anext(second)
    await first.aclose()
    threshold = gc.get_threshold()[1]
    await second.aclose()
    return threshold


def test_asynchronous_calls_restore_them_when_the_last_ends(byte_folder):
    with AsyncLLM(byte_folder, dtype="float32", device="cpu", kv_cache_tokens=256) as llm:
        assert gc.get_threshold() == (701, 11, 12)
        assert asyncio.run(threshold_after_the_first_of_two(llm)) > 11
        assert gc.get_threshold() == (701, 11, 12)


def test_blocks_may_end_in_any_order():
    first, second = fewer_full_collections(), fewer_full_collections()
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None), second.__exit__(None, None, None)
    assert gc.get_threshold() == (701, 11, 12)


def test_a_setting_made_meanwhile_stays():
    with fewer_full_collections():
        gc.set_threshold(5000, 20, 30)
    assert gc.get_threshold() == (5000, 20, 30)


def test_a_process_that_has_settled_ends_without_a_word():
    program = "import triton; from ramet.front.garbage import settle_for_good; settle_for_good()"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).stderr == b""
