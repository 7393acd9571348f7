"""The columns that a processor's stages make, with each stage called as Ray calls it."""

import json
import threading

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from ramet import InvalidInputError, SamplingParams
from ramet.batch import ProcessorConfig
from ramet.batch.local import run_locally
from ramet.batch.on_ray.engine_worker import EngineWorker
from ramet.batch.on_ray.parcels import Parcel, pack, unpack
from ramet.batch.on_ray.postprocessing import PostprocessWorker
from ramet.batch.on_ray.processor import PreprocessWorker
from ramet.batch.work import Work


@pytest.fixture
def process(echo):
    def run(columns, preprocess=None, postprocess=None):
        config = ProcessorConfig(model="echo", base_url=echo.url)
        block = EngineWorker(config, None)(PreprocessWorker(config, preprocess)(pa.table(columns)))
        (table,) = PostprocessWorker(config, postprocess)(block)
        return table

    return run


def test_a_batch_of_errors_has_the_schema_of_a_good_one(process):
    good, bad = process({"prompt": ["a"]}), process({"prompt": [""]})
    assert good.schema == bad.schema
    assert (good["error"].null_count, bad["generated_text"].null_count) == (1, 1)


@pytest.mark.usefixtures("on_model")
def test_alternatives_from_the_engine_become_columns(letters_folder, llm):
    params = SamplingParams(temperature=0, max_tokens=3, logprobs=2, prompt_logprobs=2)
    config = ProcessorConfig(model=letters_folder, device="cpu", sampling_params=params)
    parcel = Parcel([Work(0, {"prompt": "abc"})], pa.table({"prompt": ["abc"]}))
    run_locally(config, None, iter([parcel.works]), lambda ended: None)
    (table,) = PostprocessWorker(config, None)(pack(parcel))
    (row,), (result,) = table.to_pylist(), llm.generate("abc", params)
    found = row["prompt_top_logprobs"] + row["top_logprobs"]
    expected = result.prompt_top_logprobs + result.outputs[0].top_logprobs
    assert found[0] is None
    for entries, top in zip(found[1:], expected[1:], strict=True):
        assert {e["token_id"]: e["logprob"] for e in entries} == pytest.approx(top, abs=1e-4)


def test_input_columns_are_not_touched(process):
    images = pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((1, 2, 2), np.float16))
    columns = {"prompt": ["a"], "image": images, "n": pa.array([None], pa.uint8())}
    found = process(columns, preprocess=lambda row: {"prompt": row.pop("prompt") + "!"})
    assert found.select(list(columns)).equals(pa.table(columns))
    assert found["generated_text"].to_pylist() == ["a!"]


def test_a_prompt_from_preprocess_replaces_the_rows_messages(process):
    found = process({"messages": ["not JSON"]}, preprocess=lambda row: {"prompt": "mine"})
    assert found["generated_text"].to_pylist() == ["mine"]


def test_postprocess_may_hand_the_whole_row_back(process):
    found = process({"prompt": ["ab", ""]}, None, lambda row: dict(row, size=len(row["prompt"])))
    assert found["size"].to_pylist() == [2, None]
    assert found.drop_columns("size").equals(process({"prompt": ["ab", ""]}))


def test_postprocess_cannot_replace_an_input_column(process):
    with pytest.raises(InvalidInputError, match="output column 'prompt'"):
        process({"prompt": ["a"]}, None, lambda row: {"prompt": "other"})


def test_a_value_that_fits_no_column_fails_its_row(process):
    values = {"a": {"x": 1}, "b": {"x": "text"}, "c": {"x": 0.5}, "d": None, "e": {"x": object()}}
    found = process({"prompt": list(values)}, None, lambda row: values[row["prompt"]])
    assert found["x"].to_pylist() == [1, None, 0.5, None, None]
    assert found["error"].is_null().to_pylist() == [True, False, True, False, False]


def test_a_value_that_the_widened_column_cannot_hold_fails_its_row(process):
    values = {"a": {"x": 2**60 + 1}, "b": {"x": 0.5}, "c": {3: 1}}
    found = process({"prompt": list(values)}, None, lambda row: values[row["prompt"]])
    assert found["x"].to_pylist() == [None, 0.5, None]
    assert found["error"].to_pylist() == [
        f"postprocess: x is {2**60 + 1} here, but double in other rows",
        None,
        "postprocess: a column's name must be text, not 3",
    ]


def test_postprocess_may_return_matrices_and_hand_back_sampling_params(process):
    (row,) = process(
        {"prompt": ["a"]},
        lambda row: {"sampling_params": SamplingParams(max_tokens=3)},
        lambda row: dict(row, grid=np.eye(2)),
    ).to_pylist()
    assert (row["grid"], row["sampling_params"]["max_tokens"]) == ([[1, 0], [0, 1]], 3)


def test_preprocess_may_return_a_scripts_own_class_and_what_cannot_travel_fails_its_row(process):
    class Own:
        size = 7

    found = process(
        {"prompt": ["a", "b"]},
        lambda row: {"kept": Own() if row["prompt"] == "a" else threading.Lock()},
        lambda row: {"size": row["kept"].size},
    )
    assert found["size"].to_pylist() == [7, None]
    assert found["error"][1].as_py().startswith("preprocess: TypeError: cannot pickle")


def prepared(columns, preprocess=None, **settings):
    config = ProcessorConfig(model="m", base_url="http://127.0.0.1/v1", **settings)
    (parcel,) = unpack(PreprocessWorker(config, preprocess)(pa.table(columns)))
    return [work.error or work.request for work in parcel.works]


def test_token_ids_may_be_numpys():
    (ask,) = prepared({"id": [0]}, lambda row: {"prompt": tuple(np.arange(3))})
    assert json.dumps(ask.prompt) == "[0, 1, 2]"


def test_a_template_spells_out_arrays_and_bytes():
    values = np.arange(2000), "café".encode(), b"\xff"
    whole, text, bad = prepared({"id": range(3)}, lambda r: {"x": values[r["id"]]}, template="{x}")
    assert json.loads(whole.values["x"]) == list(range(2000))
    assert (text.values["x"], bad) == ("café", "x holds bytes that are not UTF-8 text")


@pytest.mark.parametrize("way", ["dataset", "preprocess", "parquet"])
def test_a_row_does_not_get_the_arguments_and_properties_of_other_rows(
    way, process, on_echo, echo, tmp_path
):
    def messages(name):
        call = {"function": {"name": "f", "arguments": {name: 1}}}
        return [{"role": "assistant", "tool_calls": [call]}, {"role": "user", "content": name}]

    schemas = {name: {"type": "object", "properties": {name: {"const": 1}}} for name in "ab"}
    columns = {
        "messages": list(map(messages, schemas)),
        "sampling_params": [{"structured_outputs": {"json": each}} for each in schemas.values()],
    }
    if way == "parquet":
        parquet.write_table(pa.table(columns), tmp_path / "in.parquet")
        on_echo(tmp_path / "in.parquet", tmp_path / "out.jsonl")
    else:
        preprocess = (lambda row: {"messages": [*row["messages"]]}) if way == "preprocess" else None
        found = process(columns, preprocess, lambda row: {"seen": row["sampling_params"]})
        assert found["seen"].to_pylist() == found["sampling_params"].to_pylist()
    sent = {body["messages"][-1]["content"]: body for _, body, _ in echo.log}
    for name, schema in schemas.items():
        assert sent[name]["messages"] == messages(name)
        assert sent[name]["response_format"]["json_schema"]["schema"] == schema
