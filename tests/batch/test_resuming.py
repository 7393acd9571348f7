"""Jobs that are interrupted, changed or run again."""

import csv
import errno
import fcntl
import hashlib
import json
import shutil
import signal
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ramet.api.errors import RametError
from support.batches import assert_echoed, numbered, read_jsonl, write_jsonl

ROWS, IN_FLIGHT, PART = 60, 8, 20
SMALL = "--batch-size", 4, "--max-concurrent-batches", 2, "--rows-per-part", PART

# Kills itself when the file that its first argument names is written, and not yet in its place.
DIES_WRITING = """
import os, sys
name, times = sys.argv.pop(1).split(":")
left = [int(times)]
def fsync(descriptor):
    left[0] -= os.readlink(f"/proc/self/fd/{descriptor}").endswith(f"/{name}.partial")
    if not left[0]:
        os.kill(os.getpid(), 9)
os.fsync = fsync
import ramet.__main__
"""

# A shell's background job starts with Ctrl-C ignored.
HEARS_CTRL_C = "import signal; signal.signal(2, signal.default_int_handler); import ramet.__main__"


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "in.jsonl", numbered(ROWS))


def assert_whole(output, echo):
    parts = sorted(output.glob("part-*")) if output.is_dir() else [output]
    assert_echoed(read_jsonl(*parts), ROWS)
    assert echo.asked.total() <= ROWS + IN_FLIGHT + PART


def interrupt(on_echo, echo, *job):
    echo.script = lambda text, attempt: (401, {}, "") if text == "row 30" else None
    assert "same command goes on" in on_echo(*job, *SMALL, status=1).err
    echo.script = lambda text, attempt: None


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT], ids=["kill", "ctrl-c"])
def test_a_driver_that_is_ended_among_its_rows_goes_on(on_echo, echo, source, tmp_path, ending):
    job = source, tmp_path / "out.jsonl", *SMALL
    echo.script = lambda *asked: driver.send_signal(ending) if asked == ("row 45", 1) else None
    line = [sys.executable, "-c", HEARS_CTRL_C, "batch", "echo", *job, "--base-url", echo.url]
    driver = subprocess.Popen(map(str, line))
    assert driver.wait() in (-9, 130) and not job[1].exists()
    on_echo(*job)
    assert_whole(job[1], echo)


@pytest.mark.parametrize(
    ("name", "point"),
    [
        ("out.jsonl", "rows-000001.parquet:1"),
        ("out.jsonl", "out.jsonl:1"),
        ("out.jsonl", "job.json:3"),
        ("out", "part-00001.jsonl:1"),
        ("out", "_SUCCESS:1"),
    ],
)
def test_a_driver_that_is_killed_as_it_writes_goes_on(on_echo, echo, source, tmp_path, name, point):
    job = source, (output := tmp_path / name), *SMALL
    line = [sys.executable, "-c", DIES_WRITING, point, "batch", "echo", *job]
    assert subprocess.run([*map(str, line), "--base-url", echo.url]).returncode == -9
    looks_finished = (output / "_SUCCESS").exists() or output.is_file()
    assert looks_finished == (point == "job.json:3")
    on_echo(*job)
    assert_whole(output, echo)


@pytest.mark.parametrize(("name", "point"), [("out.jsonl", "job.json:3"), ("out", "_SUCCESS:1")])
def test_a_job_that_saved_no_row_before_it_wrote_goes_on(
    on_echo, echo, source, tmp_path, name, point
):
    job = source, (output := tmp_path / name)
    line = [sys.executable, "-c", DIES_WRITING, point, "batch", "echo", *job]
    assert subprocess.run([*map(str, line), "--base-url", echo.url]).returncode == -9
    assert output.exists() and not [*tmp_path.rglob("rows-*")]
    on_echo(*job)
    assert_echoed(read_jsonl(*(output.glob("part-*") if output.is_dir() else [output])), ROWS)


@pytest.mark.parametrize("name", ["rows-000001.parquet", "out.jsonl"])
def test_a_full_disk_is_named_and_the_job_goes_on(on_echo, echo, source, tmp_path, name):
    job = source, tmp_path / "out.jsonl", *SMALL
    (partial := tmp_path / ".out.jsonl.state" / f"{name}.partial").parent.mkdir()
    partial.symlink_to("/dev/full")
    with pytest.MonkeyPatch.context() as patch:  # It stays full when the job tries a last save.
        patch.setattr("ramet.batch.files.location.Location.delete", lambda file: None)
        assert f"{name}: No space left on device" in on_echo(*job, status=1).err
    assert not job[1].exists()
    partial.unlink()
    on_echo(*job)
    assert_whole(job[1], echo)


def test_a_changed_job_is_refused_but_not_one_that_only_runs_otherwise(
    command, on_echo, echo, source, tmp_path
):
    interrupt(on_echo, echo, source, output := tmp_path / "out.jsonl")
    other = write_jsonl(tmp_path / "other.jsonl", numbered(ROWS)[::-1])
    assert "differs in input" in on_echo(other, output, status=2).err
    assert "differs in top_k" in on_echo(source, output, "--top-k", 5, status=2).err
    assert "differs in model" in command("b", source, output, "--base-url", echo.url, status=2).err
    on_echo(shutil.copy(source, other), output, "--batch-size", 7, "--max-retries", 1)
    assert_whole(output, echo)


def test_a_finished_folder_is_not_passed_off_as_another_format(on_echo, source, tmp_path):
    on_echo(*(job := (source, tmp_path / "out")))
    assert "differs in output_format" in on_echo(*job, "--output-format", "csv", status=2).err


def test_changed_weights_are_another_model(on_model, command, letters_folder, source, tmp_path):
    job = source, tmp_path / "out.jsonl", "--max-tokens", 1
    on_model(*job)
    copy = shutil.copytree(letters_folder, tmp_path / "copy")
    assert "0 rows ran now" in command(copy, *job, "--max-num-seqs", 2).out
    weights = bytearray((copy / "model.safetensors").read_bytes())
    weights[-1] ^= 1
    (copy / "model.safetensors").write_bytes(weights)
    assert "differs in model" in command(copy, *job, status=2).err


def test_an_input_that_changes_meanwhile_gets_no_output(on_echo, echo, source, tmp_path):
    def edit(text, attempt):
        if text == f"row {ROWS - 1}":
            write_jsonl(source, numbered(ROWS)[1:])

    echo.script = edit
    assert "changed while" in on_echo(source, tmp_path / "out.jsonl", status=1).err
    assert not (tmp_path / "out.jsonl").exists()


def test_no_answer_to_a_changed_row_is_saved(on_echo, echo, tmp_path):
    (folder := tmp_path / "in").mkdir()
    rows = numbered(ROWS)
    write_jsonl(folder / "0.jsonl", rows[:30])
    later = write_jsonl(folder / "1.jsonl", rows[30:])

    def edit(text, attempt):
        with echo.lock:
            if not edited:
                edited.append(write_jsonl(later, [{"prompt": "other"}] * 30))

    job, edited, echo.script = (folder, tmp_path / "out.jsonl", *SMALL), [], edit
    assert "1.jsonl changed while" in on_echo(*job, status=1).err
    write_jsonl(later, rows[30:])
    on_echo(*job)
    assert_echoed(read_jsonl(job[1]), ROWS)


@pytest.mark.parametrize("name", ["out.jsonl", "out"])
def test_retry_errors_runs_only_the_failed_rows(on_echo, echo, source, tmp_path, name):
    echo.script = lambda text, attempt: (400, {}, "") if text[-1] == "7" and attempt == 1 else None
    job = source, tmp_path / name, *SMALL
    printed = on_echo(*job)
    assert "6 errors" in printed.out and "--retry-errors" in printed.err
    assert "6 errors, 108 input tokens, 162 generated tokens; 0 rows ran" in on_echo(*job).out
    assert "0 errors, 120 input tokens" in on_echo(*job, "--retry-errors").out
    assert_whole(job[1], echo)
    assert echo.asked.total() == ROWS + 6 and not [*tmp_path.rglob("rows-*")]


@pytest.mark.parametrize(
    "bad", ['{"prompt": "b",}', '{"custom_id": "b", "url": "/v1/embeddings", "body": {}}']
)
def test_a_retry_is_not_advised_for_a_bad_row(on_echo, tmp_path, bad):
    call = {"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "a"}}
    good = json.dumps(call if "url" in bad else call["body"])
    (source := tmp_path / "in.jsonl").write_text(f"{good}\n{bad}")
    advice = on_echo(*(job := (source, tmp_path / "out.jsonl"))).err
    assert "--retry-errors" not in advice and "a file of its own" in advice
    source.write_text(good)
    refusal = on_echo(*job, "--retry-errors", status=2).err
    assert "a file of their own" in refusal and "discards its answers" in refusal


def test_a_job_whose_every_row_fails_is_a_failure(on_echo, echo, source, tmp_path):
    echo.script = lambda text, attempt: (400, {}, "")
    assert "every row failed" in on_echo(source, tmp_path / "out.jsonl", status=1).err


@pytest.mark.parametrize("name", ["out.jsonl", "out/part-00009.jsonl"])
def test_an_output_is_only_overwritten_when_asked(on_echo, echo, source, tmp_path, name):
    (theirs := tmp_path / name).parent.mkdir(exist_ok=True)
    theirs.write_text("precious")
    (notes := theirs.with_name("notes.txt")).write_text("kept")
    job = source, tmp_path / name.split("/")[0]
    assert "exists; give --overwrite" in on_echo(*job, status=2).err
    assert theirs.read_text() == "precious" and not echo.log
    interrupt(on_echo, echo, *job, "--overwrite")
    assert not theirs.exists()
    on_echo(*job, "--overwrite")  # The same command, so it does not start again.
    assert_whole(job[1], echo)
    assert notes.read_text() == "kept"
    assert f"{ROWS} rows ran now" in on_echo(*job, "--overwrite").out


def test_a_file_that_appears_during_a_job_is_not_overwritten(on_echo, echo, source, tmp_path):
    output = tmp_path / "out.jsonl"
    echo.script = lambda text, attempt: text == "row 0" and output.write_text("theirs") and None
    assert "exists" in on_echo(source, output, status=2).err
    assert output.read_text() == "theirs"
    assert "0 rows ran now" in on_echo(source, output, "--overwrite").out


def test_two_jobs_cannot_share_an_output(on_echo, echo, source, tmp_path):
    interrupt(on_echo, echo, source, tmp_path / "out")
    with (tmp_path / "out/_state/lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "another job" in on_echo(source, tmp_path / "out", status=1).err


def test_a_file_system_without_locks_will_do(on_echo, echo, source, tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)
    on_echo(source, tmp_path / "out.jsonl")
    assert_whole(tmp_path / "out.jsonl", echo)


def test_a_damaged_journal_file_is_named_and_its_rows_can_run_again(
    on_echo, echo, source, tmp_path
):
    interrupt(on_echo, echo, source, output := tmp_path / "out")
    (damaged := output / "_state/rows-000000.parquet").write_bytes(b"PAR1")
    assert str(damaged) in on_echo(source, output, status=1).err
    damaged.unlink()
    on_echo(source, output)
    assert_echoed(read_jsonl(output / "part-00000.jsonl"), ROWS)


VERSION_1 = """{"version": 1, "phase": "running", "counts": null, "fingerprint": {
    "input": "%s", "rows": 3, "output_format": "csv",
    "model": "served echo", "max_tokens": 5, "template": "row {id}"}}"""
VERSION_1_ROWS = {
    "row": [2, 0],
    "failed": [False, True],
    "input_tokens": [10, 0],
    "generated_tokens": [20, 0],
    "answer": ['{"generated_text": "saved", "error": null}', '{"error": "failed"}'],
}


def test_a_state_of_format_version_1_is_opened(on_echo, echo, tmp_path):
    """Later releases must pass this as it stands."""
    (source := tmp_path / "in.csv").write_bytes(b"id\n0\n1\n2\n")
    (state := tmp_path / ".out.csv.state").mkdir()
    text = VERSION_1 % hashlib.sha256(source.read_bytes()).hexdigest()
    pq.write_table(pa.table(VERSION_1_ROWS), state / "rows-000000.parquet")
    job = source, tmp_path / "out.csv", "--template", "row {id}", "--max-tokens", 5

    (state / "job.json").write_text(json.dumps(json.loads(text) | {"version": 99}))
    assert "needs a newer Ramet" in on_echo(*job, status=2).err
    (state / "job.json").write_text(text.replace('"rows": 3', '"rows": 4'))
    assert "differs in rows" in on_echo(*job, status=2).err
    (state / "job.json").write_text(text)
    assert "3 rows, 1 errors, 12 input tokens, 23 generated" in on_echo(*job).out
    found = csv.DictReader(job[1].read_text().splitlines())
    expected = [("", "failed"), ("row 1", ""), ("saved", "")]
    assert [(row["generated_text"], row["error"]) for row in found] == expected
    assert echo.asked == {"row 1": 1}


def test_answers_are_not_joined_to_rows_that_were_split_otherwise(on_echo, tmp_path):
    (source := tmp_path / "in.tsv").write_text('id\tnote\n0\t"a\n1\tb"\n2\tc\n3\td\n')
    (state := tmp_path / ".out.csv.state").mkdir()
    (state / "job.json").write_text(VERSION_1 % hashlib.sha256(source.read_bytes()).hexdigest())
    pq.write_table(pa.table(VERSION_1_ROWS), state / "rows-000000.parquet")
    job = source, tmp_path / "out.csv", "--template", "row {id}", "--max-tokens", 5
    assert "would not line up" in on_echo(*job, status=2).err


def test_a_model_has_the_fingerprint_of_format_version_1(command, source, tmp_path, monkeypatch):
    """Later releases must pass this as it stands."""

    def stop(*arguments):
        raise RametError("stopped")

    (model := tmp_path / "model").mkdir()
    read = ["config.json", "hf_quant_config.json", "shard-1.safetensors", "tokenizer.json"]
    for name in [*read, "README.md", "tokens.log"]:
        (model / name).write_text(name)
    monkeypatch.setattr("ramet.batch.local.run_locally", stop)
    flags = "--dtype", "float32", "--seed", 1, "--stop", "x", "--top-p", 1, "--max-num-seqs", 2
    command(model, source, tmp_path / "out", *flags, status=1)
    digests = b"".join(hashlib.sha256(name.encode()).digest() for name in read)
    assert json.loads((tmp_path / "out/_state/job.json").read_text())["fingerprint"] == {
        "input": hashlib.sha256(source.read_bytes()).hexdigest(),
        "rows": ROWS,
        "output_format": "jsonl",
        "model": hashlib.sha256(digests).hexdigest(),
        "dtype": "float32",
        "seed": 1,
        "stop": ["x"],
    }
