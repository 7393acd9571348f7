"""The columns that a processor's stages make, with each stage called as Ray calls it."""

import numpy as np
import pyarrow as pa
import pytest

from ramet import InvalidInputError, SamplingParams
from ramet.batch import ProcessorConfig
from ramet.batch.local import run_locally
from ramet.batch.on_ray.engine_worker import EngineWorker
from ramet.batch.on_ray.parcels import pack, unpack
from ramet.batch.on_ray.postprocessing import PostprocessWorker
from ramet.batch.on_ray.processor import PreprocessWorker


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
    (parcel,) = unpack(PreprocessWorker(config, None)(pa.table({"prompt": ["abc"]})))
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
