"""A model that cannot be run rightly is refused, by the name of the cause."""

import shutil

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from ramet import LLM, SamplingParams
from ramet.api.errors import EngineError, InvalidInputError, ModelError
from ramet.api.options import EngineOptions
from ramet.models.checkpoint import read_weights, weight_files
from ramet.models.spec import read_spec
from ramet.runner.device import choose_dtype, choose_precision
from support.models import edit_json, rope, save_tiny_model

PARAMS = SamplingParams(max_tokens=2, temperature=0, detokenize=False)


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


def edit_weights(folder, edit):
    weights = load_file(folder / "model.safetensors")
    edit(weights)
    save_file(weights, folder / "edited")
    (folder / "edited").replace(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["UnheardOfForCausalLM"]}, "UnheardOfForCausalLM"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (rope(rope_type="dynamic", factor=2.0), "dynamic"),
        ({"layer_types": ["chunked_attention"] * 3}, "chunked_attention"),
        ({"intermediate_size": 128}, r"mlp\.\w+\.weight has shape"),
        ({"attention_bias": True}, "lacks 12 weights"),
        ({"tie_word_embeddings": True}, "lm_head.weight differs"),
        ({"hidden_size": "large"}, "hidden_size"),
    ],
)
def test_a_config_that_is_not_honoured(folder, changes, cause):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ModelError, match=cause):
        LLM(folder, device="cpu")


def test_a_weight_that_the_config_does_not_mention(folder):
    edit_weights(folder, lambda w: w.update({"model.layers.0.self_attn.sinks": torch.zeros(4)}))
    with pytest.raises(ModelError, match="sinks"):
        LLM(folder, device="cpu")


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "base_model.model."])
def test_a_wrappers_prefix(folder, prefix):
    edit_weights(folder, lambda w: w.update({prefix + name: w.pop(name) for name in list(w)}))
    with pytest.raises(ModelError, match=r"ramet\.rollout\.trainer_weights"):
        LLM(folder, device="cpu")


@pytest.mark.parametrize("kept", [0, 20, 5000, -1])
def test_a_truncated_weights_file(folder, kept):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(ModelError, match=r"model\.safetensors is missing, truncated or damaged"):
        LLM(folder, device="cpu")


def test_a_missing_shard(tmp_path):
    save_tiny_model("qwen3", tmp_path, max_shard_size="150KB")
    shard = next(tmp_path.glob("model-00002-*"))
    shard.unlink()
    with pytest.raises(ModelError, match=shard.name):
        LLM(tmp_path, device="cpu")


def test_a_single_file_beside_other_shards(folder, tmp_path):
    with LLM(folder, device="cpu") as llm:
        newer = save_tiny_model("qwen3", tmp_path / "newer", max_shard_size="150KB", seed=1)
        shutil.copytree(newer, folder, dirs_exist_ok=True)
        for load in (LLM, llm.update_weights):
            with pytest.raises(ModelError, match=r"model\.safetensors and .*index\.json; remove"):
                load(folder)
    published = shutil.copytree(folder, tmp_path / "models--a--b" / "snapshots" / "0123")
    assert weight_files(published) == [published / "model.safetensors"]
    next(folder.glob("model-00002-*")).unlink()
    assert weight_files(folder) == [folder / "model.safetensors"]


def test_both_forms_of_the_same_weights(tmp_path):
    shards = weight_files(save_tiny_model("qwen3", tmp_path, max_shard_size="150KB"))
    save_file(dict(read_weights(shards)), tmp_path / "model.safetensors")
    assert weight_files(tmp_path) == [tmp_path / "model.safetensors"]


@pytest.mark.parametrize("beside_base", [True, False])
def test_an_adapter_is_not_passed_over(tiny_folder, folder, tmp_path, beside_base):
    adapted = folder if beside_base else tmp_path
    (adapted / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with LLM(tiny_folder, device="cpu") as llm:
        for load in (LLM, llm.update_weights):
            with pytest.raises(ModelError, match="merge_and_unload"):
                load(adapted)


def test_an_adapter_left_in_a_published_model_is_passed_over(folder, tmp_path):
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    published = shutil.copytree(folder, tmp_path / "models--a--b" / "snapshots" / "c")
    with LLM(published, device="cpu") as llm:
        assert llm.limits.max_model_len == 512


def test_a_missing_model(tmp_path):
    with pytest.raises(ModelError, match="is not a folder"):
        LLM(tmp_path / "nowhere")
    with pytest.raises(ModelError, match=r"config\.json"):
        LLM(tmp_path)
    with pytest.raises(ModelError, match="could not be fetched from the Hub"):
        LLM("no/such/model")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(folder, encoding):
    config = folder / "config.json"
    config.write_text(config.read_text(), encoding=encoding, newline="\r\n")
    with LLM(folder, device="cpu") as llm:
        assert llm.limits.max_model_len == 512


def test_options_that_the_model_or_machine_cannot_meet(tiny_folder):
    with pytest.raises(InvalidInputError, match="context of 512"):
        LLM(tiny_folder, max_model_len=513)
    with pytest.raises(ModelError, match="room for only 50"):
        LLM(tiny_folder, max_model_len=400, kv_cache_tokens=50)
    with pytest.raises(InvalidInputError, match="above max_num_batched_tokens"):
        LLM(tiny_folder, max_num_seqs=64, max_num_batched_tokens=8)
    with pytest.raises(InvalidInputError, match="cuda:99"):
        LLM(tiny_folder, device="cuda:99")


def test_the_tokenizers_eos_counts_too(folder, smol_folder):
    with LLM(folder, device="cpu", tokenizer=smol_folder) as llm:
        assert llm.limits.eos_token_ids == (2,)


def test_a_precision_that_the_gpu_lacks(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla T4")
    with pytest.raises(ModelError, match="Tesla T4 has no bfloat16"):
        choose_dtype("auto", torch.bfloat16, torch.device("cuda", 0))
    assert choose_dtype("half", torch.bfloat16, torch.device("cuda", 0)) == torch.float16


@pytest.mark.parametrize(
    ("capability", "asked", "cause"),
    [
        ((7, 5), "int8", "no FP8 or INT8"),
        ((7, 5), "fp8", "use 16 bits"),
        ((8, 6), "fp8", "no FP8;"),
    ],
)
def test_eight_bits_that_the_gpu_lacks(monkeypatch, tiny_folder, capability, asked, cause):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "card")
    options = EngineOptions(model=tiny_folder, dtype="half", quantization=asked)
    with pytest.raises(ModelError, match=cause):
        choose_precision(options, read_spec(tiny_folder, options), torch.device("cuda", 0))


def test_an_overflow_is_an_error_and_not_a_wrong_answer(folder):
    edit_weights(folder, lambda w: w["model.layers.1.mlp.down_proj.weight"].mul_(1e5))
    with LLM(folder, dtype="half", kv_cache_tokens=512) as llm:
        for params in (PARAMS, PARAMS.replace(temperature=1, top_p=0.9)):
            with pytest.raises(EngineError, match="overflow"):
                llm.generate([[1, 2, 3]], params)
        with pytest.raises(EngineError, match="overflow"):
            llm.score_labels([[1, 2, 3]], [4])


def test_a_cpu_cache_takes_memory_only_as_it_is_used(tiny_folder):
    before = psutil.Process().memory_info().rss
    with LLM(tiny_folder, device="cpu", kv_cache_tokens=2**21) as llm:  # 3 GiB
        llm.generate([[1, 2, 3]], PARAMS)
        assert psutil.Process().memory_info().rss - before < 2**28
