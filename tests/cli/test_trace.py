"""`ramet trace`, on the logs of real engines."""

import json
import re

import pytest

from ramet import LLM, SamplingParams
from ramet.cli.main import main


@pytest.fixture(scope="module")
def runs(tiny_folder, tmp_path_factory):
    """The log and stats of three ranks. The last has another horizon."""
    folder, found = tmp_path_factory.mktemp("logs"), []
    options = {"device": "cpu", "kv_cache_tokens": 256, "speculative_config": {"method": "suffix"}}
    options |= {"event_log": folder / "log.jsonl", "data_parallel_size": 3}
    params = SamplingParams(n=2, seed=0, max_tokens=20, allowed_token_ids=[3, 4], detokenize=False)
    for rank, horizon in enumerate([3, 3, 1]):
        with LLM(tiny_folder, data_parallel_rank=rank, **options) as llm:
            llm.generate([[1, 2, 5]], params.replace(speculation_horizon=horizon))
            found.append((folder / f"log.dp{rank}.jsonl", llm.stats()))
    return found


@pytest.fixture
def trace(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(["trace", *map(str, arguments)])
        return ended.value.code, "".join(capsys.readouterr())

    return run


def test_a_summary_agrees_with_stats(runs, trace, tmp_path):
    log, stats = runs[1]
    (tmp_path / "twice").write_text(log.read_text() * 2)
    for path, count in ((log, 1), (tmp_path / "twice", 2)):
        status, text = trace("summary", path)
        rows = dict(re.findall(r"  (\S.*?)  +(.*)", text))
        assert status == 0 and rows["ranks"].startswith("dp 1 of 3")
        assert [int(rows[n]) for n in ("runs", "steps", "draft tokens", "verified positions")] == [
            count * each for each in (1, stats.steps, stats.draft_tokens, stats.verified_positions)
        ]
        assert "8: " in rows["drafts by length"] and "8: " not in rows["drafts by horizon"]


def test_compare_ignores_times_and_ranks_and_finds_the_first_difference(runs, trace, tmp_path):
    first, same, other = (log for log, _ in runs)
    assert trace("compare", first, same) == (0, "the logs agree\n")
    lines = first.read_text().splitlines(keepends=True)
    horizons = (json.loads(text).get("after_k_histogram", {}) for text in lines)
    line = next(number for number, used in enumerate(horizons, 1) if {*used} & {"2", "3"})
    status, text = trace("compare", first, other)
    assert status == 1 and f"{first}:{line} and {other}:{line}" in text
    assert "after_k_histogram" in text and "before_k_histogram" not in text
    (short := tmp_path / "short").write_text("".join(lines[:2]))
    for pair in ((first, short), (short, first)):
        status, text = trace("compare", *pair)
        assert status == 1 and f"{short} has ended where {first}:3 goes on" in text


def test_a_timeline_has_a_slice_for_each_step(runs, trace, tmp_path):
    logs = [log for log, _ in runs]
    assert trace("timeline", *logs, "--output", tmp_path / "out") == (0, "")
    entries = json.loads((tmp_path / "out").read_text())["traceEvents"]
    assert min(entry["ts"] for entry in entries) == 0
    for process, (_, stats) in enumerate(runs, 1):
        steps = [entry for entry in entries if (entry["ph"], entry["pid"]) == ("X", process)]
        assert [step["args"]["epoch"] for step in steps] == list(range(stats.steps))
        assert [s["ts"] + s["dur"] for s in steps[:-1]] == [s["ts"] for s in steps[1:]]
    assert "one of the logs" in trace("timeline", *logs, "--output", logs[0])[1]
    assert "cannot write" in trace("timeline", *logs, "--output", tmp_path)[1]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda line: line[:30], "Invalid JSON"),
        (lambda line: b"\xff", "Invalid JSON"),
        (lambda line: b"[]", "not an event"),
        (lambda line: line.replace(b"schedule", b"other"), "'other'"),
        (lambda line: line.replace(b'"decodes"', b'"x"'), "plan.decodes: Field required"),
        (lambda line: line.replace(b'"epoch": 0', b'"epoch": "0"'), "epoch: "),
    ],
)
def test_a_malformed_line_is_named(runs, trace, tmp_path, damage, cause):
    line = runs[0][0].read_bytes().splitlines()[0]
    (bad := tmp_path / "bad").write_bytes(line + b"\n\n" + damage(line))
    for command in (["summary"], ["compare", bad], ["timeline", "--output", tmp_path / "out"]):
        status, text = trace(*command, bad)
        assert status == 2 and text.startswith(f"error: {bad}:3: ") and cause in text


def test_missing_and_empty_logs(trace, tmp_path):
    assert "cannot read" in trace("summary", tmp_path / "log")[1]
    (tmp_path / "log").touch()
    for command in (["compare", tmp_path / "log"], ["timeline", "--output", tmp_path / "out"]):
        status, text = trace(*command, tmp_path / "log")
        assert status == 2 and "no events" in text


def test_an_idle_engines_log_does_not_hide_its_pools(runs, trace, tmp_path):
    (idle := tmp_path / "idle").touch()
    status, text = trace("summary", idle, runs[0][0])
    assert status == 0 and text.startswith(f"{idle} has no events\n") and "dp 0 of 3" in text
    assert trace("timeline", idle, runs[0][0], "--output", tmp_path / "out") == (0, "")
