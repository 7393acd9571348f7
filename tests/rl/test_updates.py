"""After an update, an engine must be indistinguishable from one that was loaded afresh."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

from ramet import LLM, EngineError, ModelError
from support.policies import PARAMS, PROMPTS, assert_same, run_with_interlude, samples

PRECISIONS = {
    "float": {},
    "fp8": {"quantization": "fp8"},
    "int8": {"quantization": "int8"},
    "fp8-cache": {"kv_cache_dtype": "fp8"},
}
CPU, CUDA = {"device": "cpu", "dtype": "float32"}, {"device": "cuda", "dtype": "bfloat16"}
SETUPS = [
    *(pytest.param(CPU | each, id=f"cpu-{name}") for name, each in PRECISIONS.items()),
    pytest.param(CPU | {"async_scheduling": True}, id="cpu-overlapped"),
    pytest.param(CPU | {"tensor_parallel_size": 2, "quantization": "fp8"}, id="cpu-two-ranks"),
    *(
        pytest.param(CUDA | each, id=f"cuda-{name}", marks=pytest.mark.gpu)
        for name, each in PRECISIONS.items()
    ),
]
SIZES = {"kv_cache_tokens": 2048, "max_num_seqs": 16, "max_num_batched_tokens": 256}


@dataclass
class Rig:
    llm: LLM
    fresh: LLM  # Loaded with the new weights, and never updated.
    weights: dict  # The new ones, on the device.
    old: list
    new: list


@pytest.fixture(scope="module", params=SETUPS)
def loaded(request, policies):
    options = request.param | SIZES
    weights = {name: w.to(options["device"]) for name, w in policies.new_weights.items()}
    with LLM(policies.old, **options) as llm, LLM(policies.new, **options) as fresh:
        old, new = llm.generate(PROMPTS, PARAMS), fresh.generate(PROMPTS, PARAMS)
        for before, after in zip(samples(old), samples(new), strict=True):
            assert not np.allclose(before.token_logprobs, after.token_logprobs, atol=0.1)
        yield Rig(llm, fresh, weights, old, new)


@pytest.fixture
def rig(loaded, policies):
    yield loaded
    loaded.llm.wake_up()
    loaded.llm.resume()
    loaded.llm.update_weights(policies.old)


def generate(rig):
    return rig.llm.generate(PROMPTS, PARAMS)


def assert_refuses(rig):
    with pytest.raises(EngineError, match="no whole set of weights"):
        generate(rig)
    with pytest.raises(EngineError, match="no whole set of weights"):
        rig.llm.score_labels(PROMPTS, [1])


@pytest.mark.parametrize("form", ["mapping", "generator", "folder", "parts"])
def test_an_update_equals_a_fresh_load_and_reuses_no_warm_prefix(rig, policies, form):
    generate(rig)
    assert generate(rig)[0].num_cached_tokens >= len(PROMPTS[0]) - 1
    if form == "parts":
        rig.llm.begin_weight_update()
        for pair in rig.weights.items():
            rig.llm.load_weights([pair])
        version = rig.llm.finish_weight_update("next")
    else:
        forms = {"mapping": rig.weights, "generator": iter(rig.weights.items())}
        version = rig.llm.update_weights(forms.get(form, policies.new), "next")
    results = generate(rig)
    assert_same(results, rig.new)
    assert results[0].num_cached_tokens == 0 and version == "next"
    assert all(output.weight_versions == [("next", 8)] for output in samples(results))


def test_a_light_sleep_keeps_the_weights(rig):
    rig.llm.sleep(1)
    assert rig.llm.is_sleeping()
    rig.llm.wake_up()
    assert not rig.llm.is_sleeping()
    assert_same(generate(rig), rig.old)


@pytest.mark.parametrize("level", [1, 2])
def test_a_colocated_step_needs_no_resume(rig, level):
    generate(rig)
    rig.llm.pause("abort")
    rig.llm.sleep(level)
    rig.llm.wake_up(["weights"])
    rig.llm.update_weights(rig.weights)
    assert rig.llm.lifecycle().asleep == ("kv_cache",)
    rig.llm.wake_up(["kv_cache"])
    assert_same(generate(rig), rig.new)


@pytest.mark.parametrize("level", [None, 1, 2])
def test_a_paused_request_goes_on_with_its_kv_recomputed(rig, level):
    def interlude():
        rig.llm.pause("keep")
        if level:
            rig.llm.sleep(level)
            rig.llm.wake_up()
        rig.llm.update_weights(rig.weights, "next")
        rig.llm.resume()

    before = rig.llm.lifecycle().weight_version
    (output,) = samples(run_with_interlude(rig.llm, PROMPTS[:1], PARAMS, interlude))
    assert output.weight_versions == [(before, 4), ("next", 4)]
    assert output.finish_reason == "length"
    rig.fresh.reset_prefix_cache()
    longer = PROMPTS[0] + output.token_ids[:4]
    (rest,) = samples(rig.fresh.generate([longer], PARAMS.replace(max_tokens=4)))
    assert output.token_ids[4:] == rest.token_ids
    np.testing.assert_allclose(output.token_logprobs[4:], rest.token_logprobs, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [("model.stray.weight", (128,), "has no place"), ("model.norm.weight", (64,), "has shape")],
)
def test_a_bad_tensor_keeps_the_old_weights_or_stops_generation(rig, name, shape, message):
    faulty = [*rig.weights.items(), (name, torch.ones(shape))]
    version = rig.llm.lifecycle().weight_version
    with pytest.raises(ModelError, match=message):
        rig.llm.update_weights(faulty)
    assert_same(generate(rig), rig.old)
    with pytest.raises(ModelError, match=message):
        rig.llm.update_weights(iter(faulty))
    assert_refuses(rig)
    assert rig.llm.lifecycle().weight_version == version


def test_an_interrupted_update_is_mended_only_by_a_whole_one(rig):
    pairs = list(rig.weights.items())

    def interrupted():
        yield from pairs[:5]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        rig.llm.update_weights(interrupted())
    assert_refuses(rig)
    with pytest.raises(ModelError, match="lacks 5 weights"):
        rig.llm.update_weights(pairs[5:])
    rig.llm.sleep(1)
    rig.llm.wake_up()
    assert_refuses(rig)
    rig.llm.update_weights(pairs)
    assert_same(generate(rig), rig.new)


def test_after_a_deep_sleep_an_update_must_cover_every_weight(rig):
    rig.llm.sleep(2)
    with pytest.raises(EngineError, match="weights are asleep"):
        rig.llm.update_weights(rig.weights)
    rig.llm.wake_up()
    assert_refuses(rig)
    with pytest.raises(ModelError, match="lacks 1 weights"):
        rig.llm.update_weights(list(rig.weights.items())[1:])
    assert_refuses(rig)
    rig.llm.update_weights(rig.weights)
    assert_same(generate(rig), rig.new)


def test_updates_of_some_weights_add_up(rig):
    pairs = list(rig.weights.items())
    first, second = rig.llm.update_weights(pairs[::2]), rig.llm.update_weights(pairs[1::2])
    assert int(second) == int(first) + 1
    assert_same(generate(rig), rig.new)
