"""Inputs and outputs. The server echoes each prompt, which shows what was read."""

import csv
import datetime
import decimal
import gzip
import json

import boto3
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from moto.server import ThreadedMotoServer

from ramet.batch.files.inference import infer_schema
from support.batches import assert_echoed, numbered, read_jsonl, write_jsonl

CLEAN = 'id,prompt\n007,"café, noir"\n1e3,"say ""hi"""\n'
LINES = '{"id": "007", "prompt": "café, noir"}\n{"id": "1e3", "prompt": "say \\"hi\\""}\n'
SAVED = {
    "clean.csv": CLEAN.encode(),
    "windows.CSV": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "mac.csv": CLEAN.replace("\n", "\r").encode(),
    "semicolons.csv": 'sep=;\nid;Prompt \n007;café, noir\n1e3;"say ""hi"""'.encode(),
    "titled.csv": ("My prompts,,\n,,\n" + CLEAN.replace("\n", ",\n,,\n\n")).encode(),
    "typed.csv": CLEAN.replace(",p", ", p").replace(',"', ', "').encode(),
    "wrapped.csv": CLEAN.replace("prompt", 'prompt,"notes\n(optional)"').encode(),
    "wrapped-first.csv": ('"row\nnumber",' + CLEAN.replace("\n", "\n1,", 2)).encode(),
    "tabs.tsv": 'id\tprompt\n007\tcafé, noir\n1e3\tsay "hi"\n'.encode(),
    "cp1252.csv": CLEAN.encode("cp1252"),
    "utf-16.csv": CLEAN.encode("utf-16"),
    "windows.jsonl": LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "utf-16.jsonl": LINES.encode("utf-16"),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
}


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them_read_like_clean_ones(on_echo, tmp_path, name):
    (source := tmp_path / name).write_bytes(SAVED[name])
    output, flags = tmp_path / "out.jsonl", []
    if source.stem in ("cp1252", "utf-16"):
        assert "--encoding" in on_echo(source, output, status=2).err
        flags = ["--encoding", source.stem]
    on_echo(source, output, *flags)
    found = [(row["id"], row["generated_text"]) for row in read_jsonl(output)]
    assert found == [("007", "café, noir"), ("1e3", 'say "hi"')]


def test_a_malformed_csv_row_fails_alone(on_echo, tmp_path):
    source = tmp_path / "in.csv"
    source.write_text('id,prompt\n1,"open\n2,b\n3,c,d\n4,\n5,"two\nlines"\n6,"never closed\n7,g\n')
    on_echo(source, tmp_path / "out.jsonl")
    found = read_jsonl(tmp_path / "out.jsonl")
    texts = [row["generated_text"] for row in found]
    assert texts == [None, "b", None, None, "two\nlines", None, "g"]
    assert "line 2: a quote is out of place" in found[0]["error"]
    assert "line 4: 3 cells, but the header has 2" in found[2]["error"]


@pytest.mark.parametrize(
    "lines",
    [
        ["prompt\tid", '"To be or not\t2', "foo\t3", 'bar is 5"\t4'],
        ["id\tprompt", '1\t"opens', "", '2\tcloses"', '3\t"never closed'],
        ["prompt\tid", '"Hamlet" is a play by\t1', '"a\t2"'],
        ["prompt", '"Hamlet" is a play by'],
    ],
)
def test_stray_quotes_in_a_tsv_are_text(on_echo, tmp_path, lines):
    (source := tmp_path / "in.tsv").write_text("\n".join(lines))
    assert " 0 errors" in on_echo(source, tmp_path / "out.jsonl").out
    names, found = lines[0].split("\t"), read_jsonl(tmp_path / "out.jsonl")
    assert ["\t".join(map(row.get, names)) for row in found] == [*filter(None, lines[1:])]


@pytest.mark.parametrize("names", [("id", "prompt"), ("prompt", "id")])
@pytest.mark.parametrize(
    "prompts",
    [
        ["a\tb\r\nc\n\nd"],
        ["def f():\n\treturn 1"],
        ["Table:\na\tb\nc\td\nWhich?"],
        ["a\tb\nc", "a\nb\tc"],
        ['"a"\t1\nc', '"a"\n1\tc'],
        ["a\t2\nc", "a\n2\tc", 'Only this shows "quoting"'],
    ],
)
def test_a_quoted_tsv_keeps_tabs_and_line_breaks_in_its_cells(on_echo, tmp_path, names, prompts):
    with (source := tmp_path / "in.tsv").open("w", newline="") as file:
        writer = csv.DictWriter(file, names, dialect="excel-tab")
        writer.writeheader()
        writer.writerows({"id": 1, "prompt": prompt} for prompt in prompts)
    on_echo(source, tmp_path / "out.jsonl")
    assert [row["generated_text"] for row in read_jsonl(tmp_path / "out.jsonl")] == prompts


def test_each_file_of_a_folder_spells_its_columns_its_own_way(on_echo, tmp_path):
    (folder := tmp_path / "in").mkdir()
    for number, text in enumerate(["id,prompt\n1,a", "Prompt;ID\nb;2", "Prompt,prompt\nx,c"]):
        (folder / f"{number}.csv").write_text(text)
    on_echo(folder, tmp_path / "out.jsonl")
    assert [row["generated_text"] for row in read_jsonl(tmp_path / "out.jsonl")] == [*"abc"]


def test_a_row_that_holds_the_word_prompt_is_not_taken_for_the_header(on_echo, tmp_path):
    (source := tmp_path / "in.csv").write_text("text,topic\na,mail\nb,messages\nc,mail\n")
    assert "has no header with" in on_echo(source, tmp_path / "out.jsonl", status=2).err


def test_a_spreadsheets_own_cells_pass_through_unchanged(on_echo, tmp_path):
    (source := tmp_path / "in.csv").write_text("id,prompt\n-x7,@you\n")
    on_echo(source, tmp_path / "out.csv")
    (row,) = read_csv(tmp_path / "out.csv")
    assert (row["id"], row["prompt"], row["generated_text"]) == ("-x7", "@you", "'@you")


def test_text_in_a_csv_output_is_never_a_formula(on_echo, tmp_path):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1", "\r=1"]
    harmless = ["-5", "a=b", "a;=1", 'two\n"lines"']
    rows = [{"id": "007", "prompt": text} for text in formulas + harmless]
    on_echo(write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "out.csv")
    found = read_csv(tmp_path / "out.csv")
    assert [row["generated_text"] for row in found] == [f"'{f}" for f in formulas] + harmless
    assert all(row["prompt"] == row["generated_text"] for row in found)
    assert {row["id"] for row in found} == {"007"}
    assert '"a;=1"' in (tmp_path / "out.csv").read_text()


def test_jsonl_columns_keep_their_spelling(on_echo, tmp_path):
    line = '{"price":1.10,"big":123456789012345678901234567890,"prompt":"a"}'
    (source := tmp_path / "in.jsonl").write_text(line)
    on_echo(source, tmp_path / "out.jsonl")
    assert (tmp_path / "out.jsonl").read_text().startswith(line[:-1])


def test_parquet_columns_keep_their_types(on_echo, echo, tmp_path):
    table = pa.table(
        {
            "messages": [
                [{"role": "user", "content": "a"}],
                [{"role": "user", "content": "b", "name": "x"}],
            ],
            "small": pa.array([1, None], pa.int8()),
            "time": pa.array([1, 2], pa.timestamp("ns", "UTC")),
            "day": [datetime.date(2020, 1, 2), None],
            "price": [decimal.Decimal("1.10"), None],
            "kind": pa.array(["x", "x"]).dictionary_encode(),
            "grade": pa.DictionaryArray.from_arrays([1, None], ["low", "high"], ordered=True),
            "map": pa.array([[("a", 1)], None], pa.map_(pa.string(), pa.int32())),
            "image": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((2, 2, 2), np.float32)),
            "far": pa.array([5_000_000, 1], pa.date32()),
            "blob": [b"\xff", b""],
            "ratio": [float("inf"), 0.5],
        }
    )
    pq.write_table(table, source := tmp_path / "in.parquet")
    on_echo(source, tmp_path / "out.parquet")
    found = pq.read_table(tmp_path / "out.parquet")
    assert found.select(table.column_names).equals(pq.read_table(source))
    assert found["generated_text"].to_pylist() == ["a", "b"]
    assert [{"role": "user", "content": "a"}] in [body["messages"] for _, body, _ in echo.log]
    on_echo(source, tmp_path / "out.jsonl")
    row = read_jsonl(tmp_path / "out.jsonl")[0]
    assert [row[n] for n in ("day", "price", "blob", "ratio")] == [
        "2020-01-02",
        "1.10",
        "/w==",
        None,
    ]


def test_parquet_files_that_differ_in_columns_are_cut_into_parts(on_echo, tmp_path):
    (folder := tmp_path / "in").mkdir()
    rows = numbered(12)
    for number, (start, stop) in enumerate([(0, 5), (5, 5), (5, 6), (6, 12)]):
        table = pa.Table.from_pylist(rows).slice(start, stop - start)
        if number == 2:
            table = table.select([1, 0]).append_column("extra", pa.array(["x"]))
        pq.write_table(table, folder / f"{number}.parquet")
    on_echo(folder, tmp_path / "out", "--rows-per-part", 4)
    parts = [pq.read_table(part) for part in sorted(tmp_path.glob("out/part-*"))]
    assert [len(part) for part in parts] == [4, 4, 4]
    assert_echoed((found := pa.concat_tables(parts)).to_pylist(), 12)
    assert found["extra"].to_pylist() == [None] * 5 + ["x"] + [None] * 6


@pytest.mark.parametrize("pattern", ["", "*/*/*.parquet"])
def test_partition_folders_are_text_columns(on_echo, tmp_path, pattern):
    folder, keys = tmp_path / "above=1", ["007", None, "a/b é+"]
    table = pa.table({"prompt": [*"abc"], "key": keys, "_day": ["1"] * 3})
    pq.write_to_dataset(table, folder, partition_cols=["_day", "key"])
    pq.write_table(
        table.slice(0, 1).set_column(1, "key", [["own"]]), next(folder.rglob("*7")) / "z.parquet"
    )
    expected = [("a", "007"), ("a", "own"), ("b", None), ("c", "a/b é+")]
    on_echo(folder / pattern, tmp_path / "out.parquet")
    on_echo(folder / pattern, tmp_path / "out.jsonl", "--template", "{_day}")
    for rows in (
        pq.read_table(tmp_path / "out.parquet").to_pylist(),
        read_jsonl(tmp_path / "out.jsonl"),
    ):
        assert [(row["prompt"], row["key"]) for row in rows] == expected
        assert "above" not in rows[0]
    assert {row["generated_text"] for row in rows} == {"1"}


def test_a_partition_is_part_of_a_job_only_if_prompts_use_it(on_echo, tmp_path):
    (folder := tmp_path / "in/lang=en").mkdir(parents=True)
    write_jsonl(folder / "0.json", [{"prompt": "a"}, {"prompt": "b", "lang": "own"}])
    passed = folder.parent, tmp_path / "passed.jsonl"
    used = folder.parent, tmp_path / "used.jsonl", "--template", "{lang}"
    on_echo(*passed)
    on_echo(*used)
    assert [row["lang"] for row in read_jsonl(passed[1])] == ["en", "own"]
    folder.rename(folder.with_name("lang=fr"))
    assert "0 rows ran now" in on_echo(*passed).out
    assert "differs in partitions" in on_echo(*used, status=2).err


def test_a_pandas_index_stays_an_index(on_echo, tmp_path):
    pd.DataFrame({"prompt": [*"abc"]}, index=[5, 3, 9]).to_parquet(tmp_path / "in.parquet")
    on_echo(tmp_path / "in.parquet", tmp_path / "out.parquet")
    found = pd.read_parquet(tmp_path / "out.parquet")["generated_text"]
    assert found.to_dict() == {5: "a", 3: "b", 9: "c"}


def test_parquet_text_that_is_not_utf8_fails_its_row(on_model, tmp_path):
    prompts = pa.array([b"a", b"\xff"]).view(pa.string())
    pq.write_table(pa.table({"prompt": prompts}), source := tmp_path / "in.parquet")
    on_model(source, tmp_path / "out.jsonl", "--max-tokens", 1)
    good, bad = read_jsonl(tmp_path / "out.jsonl")
    assert good["error"] is None and "not valid Unicode" in bad["error"]


def test_large_integers_far_from_a_float_keep_their_digits_in_parquet(on_echo, tmp_path):
    rows = [{"prompt": "", "id": 2**60 + 1}] * 1024 + [{"prompt": "a", "id": 0.5}]
    on_echo(write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "out.parquet")
    found = pq.read_table(tmp_path / "out.parquet")["id"].to_pylist()
    assert found[-2:] == [str(2**60 + 1), "0.5"]


def test_a_column_of_mixed_types_becomes_text_in_parquet(on_echo, tmp_path):
    rows = [{"prompt": "a", "id": 1, "x": 1, "extra": {}}, {"prompt": "b", "id": "007", "x": 0.5}]
    on_echo(write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "out.parquet")
    found = pq.read_table(tmp_path / "out.parquet", columns=["id", "x", "extra"]).to_pydict()
    assert found == {"id": ["1", "007"], "x": [1.0, 0.5], "extra": ["{}", None]}


def test_objects_with_ever_new_keys_become_text_in_parquet():
    wide = {f"feature{index}": 1 for index in range(1100)}
    rows = [
        {"grades": {f"doc{index}": 1}, "few": {f"kind{index % 50}": 1}} for index in range(1100)
    ]
    rows[0]["wide"], rows[-1]["wide"] = wide, {"late": 1}
    grades, few, wide = infer_schema(["grades", "few", "wide"], lambda: rows).types
    assert (grades, few.num_fields, wide.num_fields) == (pa.string(), 50, 1101)


@pytest.mark.parametrize("pattern", ["", "*.jsonl", "**/part-*"])
def test_a_folder_or_glob_becomes_ordered_parts_with_a_marker(on_echo, tmp_path, pattern):
    (folder := tmp_path / "in").mkdir()
    for number, row in enumerate(numbered(11)):
        write_jsonl(folder / f"part-{number}.jsonl", [row])
    for other in ("README.md", "dataset_info.json", "._part-0.jsonl"):
        (folder / other).write_text("not rows")
    output = tmp_path / "out"
    on_echo(folder / pattern, output, "--rows-per-part", 4, "--output-format", "parquet")
    parts = [f"part-0000{number}.parquet" for number in range(3)]
    assert sorted(path.name for path in output.iterdir()) == ["_SUCCESS", "_state", *parts]
    assert_echoed(pq.read_table(output).to_pylist(), 11)


@pytest.mark.parametrize(
    ("given", "output", "refused"),
    [
        ("", "out.jsonl", True),
        ("*.jsonl", "out.jsonl", True),
        ("**/*.jsonl", "out/", True),
        ("*.jsonl", "out/", False),
        ("*.jsonl", "out.csv", False),
        ("", "_out.jsonl", False),
    ],
)
def test_an_output_that_the_next_run_would_read_is_refused(
    on_echo, tmp_path, given, output, refused
):
    write_jsonl(tmp_path / "in.jsonl", numbered(1))
    job = tmp_path / given, f"{tmp_path}/{output}"
    if refused:
        assert "overlaps the input" in on_echo(*job, status=2).err
    else:
        on_echo(*job)
        assert "0 rows ran now" in on_echo(*job).out


CALL = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "a"}}


def test_a_plain_row_in_a_batch_file_fails_alone(on_echo, echo, tmp_path):
    lines = [CALL, {"custom_id": "b", "prompt": "b"}, CALL | {"custom_id": "c"}]
    on_echo(write_jsonl(tmp_path / "in.jsonl", lines), tmp_path / "out.jsonl")
    first, bad, last = read_jsonl(tmp_path / "out.jsonl")
    assert [line["custom_id"] for line in (first, bad, last)] == ["a", "b", "c"]
    assert bad["response"] is None and "url must be" in bad["error"]["message"]
    assert last["response"]["body"]["choices"][0]["text"] == "a"
    assert [body for _, body, _ in echo.log] == [{"prompt": "a", "model": "echo"}] * 2


@pytest.mark.parametrize(
    ("rows", "output", "flags", "message"),
    [
        ([CALL, {"custom_id": "b"}, CALL], "o.jsonl", [], "'a' in in.jsonl, line 3 (first in"),
        ([CALL], "o.csv", [], "answered in JSONL"),
        ([CALL], "o.jsonl", ["--temperature", 0], "temperature has no use"),
        ([{"prompt": "a", "generated_text": "b"}], "o.jsonl", [], "column 'generated_text'"),
        ([{"text": "a"}], "o.jsonl", [], "or a --template"),
        ([{"text": "a"}], "o.jsonl", ["--template", "{txt}"], "names the column 'txt'"),
        ([], "o.jsonl", [], "has no rows"),
        ([[{"prompt": "a"}]], "o.jsonl", [], "is a JSON array"),
        ([{"prompt": "a"}], "o.xlsx", [], "must end in"),
        ([{"prompt": "a"}], "in.jsonl", ["--overwrite"], "overlaps the input"),
        ([{"prompt": "a"}], ".", ["--overwrite"], "overlaps the input"),
    ],
)
def test_a_job_that_cannot_work_changes_nothing(
    on_echo, echo, tmp_path, rows, output, flags, message
):
    source = write_jsonl(tmp_path / "in.jsonl", rows)
    assert message in on_echo(source, tmp_path / output, *flags, status=2).err
    assert not echo.log and [*tmp_path.iterdir()] == [source] and read_jsonl(source) == rows


@pytest.fixture
def bucket(monkeypatch):
    """A client, and the query that points a URI at its server."""
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "fake")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    address = "{}:{}".format(*server.get_host_and_port())
    client = boto3.client("s3", endpoint_url=f"http://{address}")
    client.create_bucket(Bucket="jobs")
    yield client, f"?endpoint_override={address}&scheme=http&region=us-east-1"
    server.stop()


def test_a_job_reads_resumes_and_writes_on_s3(on_echo, echo, bucket):
    client, query = bucket
    for half in (0, 1):
        lines = "\n".join(map(json.dumps, numbered(20)[10 * half :][:10]))
        client.put_object(Bucket="jobs", Key=f"in/{half}.jsonl", Body=lines)

    def outputs():
        keys = [item["Key"] for item in client.list_objects_v2(Bucket="jobs")["Contents"]]
        return [key for key in keys if key.startswith(("out/part", "out/_SUCCESS"))]

    job = f"s3://jobs/in/*.jsonl{query}", f"s3://jobs/out/{query}", "--rows-per-part", 8
    echo.script = lambda text, attempt: (401, {}, "") if (text, attempt) == ("row 12", 1) else None
    on_echo(*job, "--max-concurrent-requests", 1, status=1)
    assert not outputs()
    assert "8 rows ran now" in on_echo(*job).out
    marker, *parts = outputs()
    texts = [client.get_object(Bucket="jobs", Key=key)["Body"].read() for key in parts]
    assert marker == "out/_SUCCESS" and len(parts) == 3
    assert_echoed(map(json.loads, b"".join(texts).splitlines()), 20)
