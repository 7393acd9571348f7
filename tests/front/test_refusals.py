"""Bad input gets a clear error before any work starts."""

import shutil

import numpy as np
import pytest

from ramet import LLM, AsyncLLM, EngineError, InvalidInputError, ModelError, SamplingParams

SHORT = SamplingParams(max_tokens=2, ignore_eos=True)


@pytest.fixture
def refused(byte_llm):
    def check(message, method, *arguments, **keywords):
        before = byte_llm.stats()
        with pytest.raises(InvalidInputError, match=message):
            getattr(byte_llm, method)(*arguments, **keywords)
        assert byte_llm.stats() == before
        assert len(byte_llm.generate("still usable", SHORT)[0].outputs[0].token_ids) == 2

    return check


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "prompt 1 is empty"),
        ([], "prompt 1 is empty"),
        ([5, 256], r"prompt 1 holds token id 256, outside the vocabulary \(0 to 255\)"),
        ([-1], "prompt 1 holds token id -1"),
        ([2**31], "prompt 1 holds token id 2147483648"),
        (np.array([2**32 + 5]), "prompt 1 holds token id 4294967301"),
        ([1.0], "prompt 1 holds 1.0, but token ids must be integers"),
        (np.ones(2), "prompt 1 holds 1.0"),
        (["a"], "prompt 1 holds 'a'"),
        (None, "prompt 1 must be a string or a list of token ids"),
        (b"bytes", "prompt 1 must be a string or a list of token ids"),
        ({"input_ids": [1]}, "prompt 1 must have one key"),
        ("a\udc80", "prompt 1 is not valid Unicode"),
        ([1] * 513, "prompt 1 is too long: it has 513 tokens, and the context holds 512"),
    ],
)
def test_bad_prompts(refused, prompt, message):
    refused(message, "generate", ["fine", prompt], SHORT)
    refused(message, "score_labels", ["fine", prompt], [1, 2])


def test_only_generating_needs_room_for_a_token(byte_llm, refused):
    refused("at least one to generate", "generate", [[1] * 512])
    refused("513 tokens", "score_continuations", [[1] * 510], [[1] * 3])
    assert byte_llm.score_labels([[1] * 512], [3]).logprobs.shape == (1, 1)
    assert len(byte_llm.generate([[1] * 511], SHORT)[0].outputs[0].token_ids) == 1


def test_a_prompt_longer_than_the_cache(tiny_folder):
    with (
        LLM(tiny_folder, kv_cache_tokens=64) as llm,
        pytest.raises(InvalidInputError, match=r"KV cache holds 64 \(kv_cache_tokens\)"),
    ):
        llm.score_labels([[1] * 65], [1])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"logit_bias": {256: 1}}, "logit_bias holds token id 256"),
        ({"allowed_token_ids": [999]}, "allowed_token_ids holds token id 999"),
        ({"stop_token_ids": [256]}, "stop_token_ids holds token id 256"),
        ({"logprobs": 21}, "logprobs=21 is above the engine's max_logprobs=20"),
        ({"prompt_logprobs": 21}, "prompt_logprobs=21 is above"),
        ({"min_tokens": 1, "allowed_token_ids": [9], "stop_token_ids": [9]}, "min_tokens=1 cannot"),
    ],
)
def test_settings_beyond_the_engine(refused, settings, message):
    refused(f"prompt 1: {message}", "generate", ["a", "b"], [SHORT, SamplingParams(**settings)])


def test_bad_arguments(refused):
    refused("got 1 sampling_params for 2 prompts", "generate", ["a", "b"], [SHORT])
    refused("must be a ramet.SamplingParams", "generate", "a", {"max_tokens": 1})
    refused("got 2 priorities for 1 prompts", "generate", "a", priority=[1, 2])
    refused("priority must be", "generate", "a", priority=0.5)
    refused("cache_salt must be", "generate", "a", cache_salt=3)
    refused("label_token_ids is empty", "score_labels", "a", [])
    refused("label_token_ids holds token id 256", "score_labels", "a", [1, 256])
    refused("continuation 0 is empty", "score_continuations", "a", "")
    refused("got 1 continuations for 2 prompts", "score_continuations", ["a", "b"], "c")
    refused("list of messages", "chat", "hello")
    refused("did you mean 'tools'", "chat", [{"role": "user", "content": "a"}], tool=[])


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": float("nan")},
        {"temperature": -1},
        {"top_p": 0},
        {"max_tokens": -1},
        {"presence_penalty": float("inf")},
        {"logit_bias": {1: float("nan")}},
        {"stop": ""},
        {"temprature": 1},
    ],
)
def test_bad_settings_are_named(settings):
    with pytest.raises(InvalidInputError, match=next(iter(settings))):
        SamplingParams(**settings)


@pytest.mark.parametrize("door", [LLM, AsyncLLM])
def test_bad_models_and_options(door, tiny_folder, tmp_path):
    with pytest.raises(InvalidInputError, match="did you mean 'max_model_len'"):
        door(tiny_folder, max_model_length=8)
    with pytest.raises(InvalidInputError, match="max_logprobs=1"):
        door(tiny_folder, SamplingParams(logprobs=2), max_logprobs=1)
    with pytest.raises(ModelError, match="absent"):
        door(tmp_path / "absent")
    with pytest.raises(ModelError, match="absent"):
        door(tiny_folder, tokenizer=tmp_path / "absent")

    weights = next(shutil.copytree(tiny_folder, tmp_path / "cut").glob("*.safetensors"))
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ModelError, match=weights.name):
        door(weights.parent)


def test_ids_need_no_tokenizer_but_text_does(tiny_folder, byte_folder):
    with LLM(tiny_folder) as llm:
        for prompt, params in (("text", SHORT.replace(detokenize=False)), ([1, 2], SHORT)):
            with pytest.raises(ModelError, match="has no tokenizer"):
                llm.generate([prompt], params)
        assert llm.stats().steps == 0
        (output,) = llm.generate([[1, 2]], SHORT.replace(detokenize=False))[0].outputs
        assert (output.text, len(output.token_ids)) == ("", 2)
    with pytest.raises(EngineError, match="closed"):
        llm.score_labels([[1]], [1])
    with LLM(tiny_folder, tokenizer=byte_folder) as llm:
        assert len(llm.generate("text", SHORT)[0].prompt_token_ids) == 4
