"""What a job holds beyond its rows in flight."""

import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ramet.batch import ProcessorConfig
from ramet.batch.config import FileOptions
from ramet.batch.files.location import Location
from ramet.batch.files.source import Source
from ramet.batch.job import FileJob
from ramet.protocol.rerank_options import RerankOptions
from support.batches import numbered, write_jsonl


def answer_at_once(config, reranking, batches, report):
    for works in batches:
        for work in works:
            work.answer = {"generated_text": work.row["prompt"]}
        report(works[::-1])


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
def test_ten_times_the_rows_take_a_few_bytes_more_for_each(tmp_path, monkeypatch, ending):
    def peak(rows):
        source = write_jsonl(tmp_path / "in.jsonl", numbered(rows))
        names = str(source), str(tmp_path / f"{rows}.{ending}")
        tracemalloc.start()
        try:
            job = FileJob(config, *names, FileOptions(rows_per_part=256), RerankOptions())
            tracemalloc.reset_peak()  # Hashing the input has a buffer, which would hide the rest.
            assert job.run(answer_at_once).rows == rows
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    monkeypatch.setattr("ramet.batch.files.source._ROWS_AT_ONCE", 256)
    config = ProcessorConfig(model="m", base_url="http://127.0.0.1/v1")
    peak(1)  # Imports what is needed.
    assert peak(6000) - peak(600) < 5400 * 16


def test_fewer_rows_are_held_at_once_if_they_are_large(tmp_path, monkeypatch):
    monkeypatch.setattr("ramet.batch.files.source._BYTES_AT_ONCE", 40_000)
    images = [bytes([index]) * 10_000 for index in range(20)]
    table = pa.table({"prompt": ["a"] * 20, "image": images})
    pq.write_table(table, path := tmp_path / "in.parquet", compression="none")
    source = Source(Location.parse(str(path)), None, "utf-8")
    assert max(map(len, source.tables(source.schema()))) == 4


def test_fewer_answers_are_held_at_once_if_they_are_large(tmp_path, monkeypatch):
    monkeypatch.setattr("ramet.batch.files.writers._ANSWER_BYTES_AT_ONCE", 40_000)
    prompts = [letter * 10_000 for letter in "abcdefghij"]
    source = write_jsonl(tmp_path / "in.jsonl", [{"prompt": prompt} for prompt in prompts])
    config, output = (
        ProcessorConfig(model="m", base_url="http://127.0.0.1/v1"),
        tmp_path / "a.parquet",
    )
    FileJob(config, str(source), str(output), FileOptions(), RerankOptions()).run(answer_at_once)
    written = pq.ParquetFile(output)
    assert [len(written.read_row_group(n)) for n in range(written.num_row_groups)] == [4, 4, 2]
    assert written.read()["generated_text"].to_pylist() == prompts
