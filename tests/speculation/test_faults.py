"""Bad settings and a failing log are named, and harm as little as they can."""

from pathlib import Path

import pytest

from ramet import LLM, SamplingParams
from ramet.api.errors import EngineError, InvalidInputError
from ramet.api.speculation import SpeculativeConfig

OPTIONS = {"device": "cpu", "kv_cache_tokens": 256}
PROMPTS = [[3] * 5]
PARAMS = SamplingParams(max_tokens=8, allowed_token_ids=[3], detokenize=False)


def test_default_draft_lengths_add_nothing_to_a_refusal():
    assert SpeculativeConfig(method="suffix").num_speculative_tokens == 8
    assert SpeculativeConfig(method="eagle3", model="head").num_speculative_tokens == 3
    with pytest.raises(InvalidInputError, match=r"should be 'suffix' or 'eagle3'$"):
        SpeculativeConfig(method="ngram")


def test_a_horizon_function_of_other_arguments_is_refused_at_start():
    with pytest.raises(InvalidInputError, match="must take a request and its draft's length"):
        SpeculativeConfig(method="suffix", horizon=lambda request: 1)


def test_a_number_as_the_horizon_is_told_where_it_belongs():
    with pytest.raises(InvalidInputError, match=r"auto or a function; .* speculation_horizon"):
        SpeculativeConfig(method="suffix", horizon=3)


def test_a_horizon_function_that_fails_is_named_and_the_next_call_runs(tiny_folder):
    answers = [None]
    config = {"method": "suffix", "horizon": lambda request, length: answers[-1]}
    with LLM(tiny_folder, speculative_config=config, **OPTIONS) as llm:
        with pytest.raises(EngineError, match=r"horizon function gave no number .*NoneType"):
            llm.generate(PROMPTS, PARAMS, cache_salt="no source of drafts")
        answers.append(float("inf"))
        assert llm.generate(PROMPTS, PARAMS)[0].outputs[0].token_ids == [3] * 8
        assert llm.stats().accepted_tokens == 6


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a file that is always full")
@pytest.mark.parametrize("tokens", [2, 60], ids=["flushing", "writing"])
def test_a_full_disk_ends_the_log_and_no_request(tiny_folder, caplog, tokens):
    with LLM(tiny_folder, event_log="/dev/full", **OPTIONS) as llm:
        for _ in range(2):
            [result] = llm.generate(PROMPTS, PARAMS.replace(max_tokens=tokens))
            assert result.outputs[0].token_ids == [3] * tokens
    assert caplog.text.count("event_log /dev/full stops here") == 1


def test_a_log_may_be_in_the_home_folder(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with LLM(tiny_folder, event_log="~/log", **OPTIONS) as llm:
        llm.generate(PROMPTS, PARAMS)
    assert len((tmp_path / "log").read_text().splitlines()) == 8


def test_a_log_needs_a_name_and_a_rank_in_its_pool(tiny_folder, tmp_path):
    with pytest.raises(InvalidInputError, match="cannot write event_log"):
        LLM(tiny_folder, event_log=".", data_parallel_size=2)
    with pytest.raises(InvalidInputError, match="rank=2 must be below data_parallel_size=2"):
        LLM(tiny_folder, event_log=tmp_path / "log", data_parallel_rank=2, data_parallel_size=2)
