"""`ramet generate`, and the flags and reference page made from the declarations."""

import json
import shutil
from pathlib import Path

import pytest

import ramet
from ramet.api.options import EngineOptions
from ramet.cli.main import main
from ramet.cli.reference import reference_page
from ramet.front.model_defaults import fill_unset, read_model_defaults


@pytest.fixture
def run(capsys):
    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return exit_info.value.code, *capsys.readouterr()

    return run_command


def test_the_chat_template_is_used_unless_raw(run, smol_folder):
    greedy = "--temperature", 0, "--max-tokens", 12, "--dtype", "float32"
    code, out, _ = run("generate", smol_folder, "What is the capital of France?", *greedy)
    assert (code, out) == (0, "The capital of France is Paris.\n")

    flags = "--raw", "--stop", "6", "--stop", "7"
    code, out, _ = run("generate", smol_folder, "1, 2, 3,", "2, 3, 4,", *flags, *greedy)
    assert (code, out) == (0, "> 1, 2, 3,\n 4, 5, \n\n> 2, 3, 4,\n 5, \n\n")


def test_unset_flags_come_from_the_generation_config(run, tiny_folder, smol_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"top_k": 1, "max_new_tokens": 5}')
    shutil.copy(smol_folder / "tokenizer.json", folder)  # Without a chat template.

    def samples(*flags):
        code, out, _ = run("generate", folder, "a", "--n", 2, "--ignore-eos", "--json", *flags)
        result = json.loads(out)
        assert (code, result["prompt"]) == (0, "a")
        return [output["token_ids"] for output in result["outputs"]]

    first, second = samples()
    assert first == second and len(first) == 5
    first, second = samples("--top-k", 0, "--max-tokens", 9, "--temperature", 9, "--seed", 0)
    assert first != second and len(first) == 9
    assert samples("--logit-bias", '{"7": 100}') == [[7] * 5] * 2

    defaults = read_model_defaults(folder)
    assert fill_unset(ramet.SamplingParams(min_tokens=8), defaults).max_tokens == 8
    with ramet.LLM(folder) as llm:
        assert llm.sampling_params == ramet.SamplingParams()


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["a", "--temperature", "nan"], 2, "temperature='nan'"),
        (["a", "--max-model-len", "-1"], 2, "max_model_len='-1'"),
        (["a", "--dtype", "int4"], 2, "'bfloat16'"),
        (["a", "--logit-bias", "7"], 2, "logit_bias=7"),
        (["a", "--logit-bias", "{"], 2, "--logit-bias takes a JSON object"),
        (["a", ""], 2, "prompt 1 is empty"),
        (["a"], 1, "absent"),
    ],
)
def test_errors_are_one_line_and_flags_are_checked_first(run, tmp_path, arguments, code, message):
    found, out, err = run("generate", tmp_path / "absent", *arguments)
    assert (found, out) == (code, "")
    assert err.startswith("error: ") and message in err and err.count("\n") == 1


def test_an_unknown_flag_is_refused(run):
    code, _, err = run("generate", "model", "a", "--max-model-length", 8)
    assert code == 2 and "--max-model-length" in err


def test_every_option_is_a_flag(run):
    code, out, _ = run("generate", "--help")
    names = {*EngineOptions.model_fields, *ramet.SamplingParams.model_fields} - {"model"}
    assert code == 0
    assert {f"--{name.replace('_', '-')}" for name in names} <= set(out.split())


def test_the_reference_page_is_current():
    page = Path(__file__).parents[2] / "docs" / "options.md"
    assert page.read_text() == reference_page(), "run `make docs`"
