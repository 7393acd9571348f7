"""Which model a config stands for."""

import pytest
import transformers

from ramet import LLM, ModelError
from ramet.api.options import EngineOptions
from ramet.models.spec import config_difference, read_spec
from support.models import (
    ALTERNATING,
    EXPERTS,
    GREEDY,
    SMALL,
    STEM,
    Reference,
    edit_json,
    rope,
    save_tiny_model,
    tiny_config,
    worst_error,
)

CODE = {"auto_map": {"AutoModelForCausalLM": "odd.Odd"}}


@pytest.fixture
def spec_of(tmp_path):
    def read(name, architecture, **changes):
        tiny_config(name).save_pretrained(tmp_path)
        edit_json(tmp_path / "config.json", architectures=[architecture], **changes)
        return read_spec(tmp_path, EngineOptions(model=tmp_path))

    return read


def test_model_type_decides_the_maths(spec_of):
    assert spec_of("mistral", "LlamaForCausalLM").windows == (24, 24, 24)
    assert spec_of("granite", "LlamaForCausalLM").survey.blueprint.name == "GraniteForCausalLM"


@pytest.mark.parametrize(
    ("architecture", "classes"),
    [
        ("LLaMAForCausalLM", 0),
        ("FSDPLlamaForCausalLM", 0),
        ("FSDPLlamaForSequenceClassification", 2),
        ("MistralForSequenceClassification", 2),
    ],
)
def test_other_names_keep_their_head(spec_of, architecture, classes):
    spec = spec_of("llama", architecture)
    assert (spec.survey, spec.classes) == (None, classes)


def test_a_mistral_with_layer_types_keeps_the_own_decoder(spec_of):
    spec = spec_of("mistral", "MistralForCausalLM", model_type="ministral", **ALTERNATING)
    assert (spec.survey, spec.windows) == (None, (24, None, 24))


@pytest.mark.parametrize(
    ("architecture", "changes", "cause"),
    [
        ("LlamaForTokenClassification", {}, "not the text decoder"),
        ("LlamaForRewardModel", {}, "does not have it"),
        ("LLaMAForCausalLM", CODE, "trust_remote_code"),
        ("LlamaForCausalLM", CODE | {"model_type": "odd"}, "trust_remote_code"),
    ],
)
def test_other_models_do_not_become_plain_ones(spec_of, architecture, changes, cause):
    with pytest.raises(ModelError, match=cause):
        spec_of("llama", architecture, **changes)


@pytest.mark.parametrize(
    ("name", "architecture"), [("mixtral", "MixtralForCausalLM"), ("olmoe", "OlmoeForCausalLM")]
)
def test_a_config_in_memory_differs_only_by_its_maths(name, architecture, tmp_path):
    def difference(**changes):
        config = tiny_config(name, **changes)
        return config_difference(config, tmp_path, EngineOptions(model=tmp_path))

    tiny_config(name, architectures=[architecture]).save_pretrained(tmp_path)
    harmless = {"dtype": "bfloat16", "use_cache": False, "pad_token_id": 3, "eos_token_id": [4]}
    assert difference(**harmless, output_router_logits=True, router_aux_loss_coef=0.5) is None
    assert difference(vocab_size=264) == "vocab_size"
    assert "rope" in difference(**rope(rope_type="dynamic", factor=2.0))


@pytest.mark.parametrize(
    ("name", "changes"),
    [("Exaone", {}), ("SarvamMoE", {"head_dim": 16, "n_group": 1, "topk_group": 1, **EXPERTS})],
)
def test_files_whose_names_transformers_converts(name, changes, tmp_path):
    if not hasattr(transformers, f"{name}Config"):
        pytest.skip("this release of Transformers lacks the model")
    save_tiny_model(name, tmp_path, num_hidden_layers=2, **changes)
    with LLM(tmp_path, device="cpu", **SMALL) as llm:
        results = llm.generate([STEM[:9]], GREEDY.replace(max_tokens=1))
    assert worst_error(results, Reference(tmp_path)) < 1e-3
