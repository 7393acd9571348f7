"""Runs each page's examples in order. Only the server's port and the bucket are replaced."""

import re
import runpy
import subprocess
from functools import partial
from pathlib import Path

import pytest

from ramet import LLM
from ramet.cli.main import main
from support.manual import PAGES, ROOT, examples, split_command

NOT_RUN = {
    r"make (demo|test)": "installs packages, and then runs `ramet generate` or these tests",
    r"\S*pip install|python3\.12 -m venv": "installs packages",
    r"pytest ": "is a test run of its own",
    r"python benchmarks/": "is a benchmark, which takes minutes or needs a GPU",
}
NEEDS_RAY = re.compile("import ray|--concurrency")

pytestmark = pytest.mark.filterwarnings("ignore::ramet.rerank.RerankWarning")  # Random weights.


class Reader:
    """Follows one page, and starts the server or Ray when an example first needs it."""

    def __init__(self, request, monkeypatch, workspace):
        self._fixture, self._monkeypatch = request.getfixturevalue, monkeypatch
        self._bucket, self.names = (workspace / "bucket").as_uri(), {}

    def python(self, source):
        exec(compile(self._prepare(source), source, "exec"), self.names)

    def sh(self, line):
        variables, words = split_command(line := self._prepare(line))
        for name, value in variables.items():
            self._monkeypatch.setenv(name, value)
        match words:
            case ["ramet", "serve", model, *_]:
                assert self._server().http.get(f"/v1/models/{model}").is_success
            case ["ramet", *arguments]:
                with pytest.raises(SystemExit) as ended:
                    main([name for word in arguments for name in expand(word)])
                assert ended.value.code == 0, line
            case ["python", script, *arguments] if script.startswith("examples/"):
                self._monkeypatch.setattr("sys.argv", [script, *arguments])
                runpy.run_path(script, run_name="__main__")
            case ["echo", *_]:
                subprocess.run(line, shell=True, check=True)
            case _:
                assert any(re.match(known, " ".join(words)) for known in NOT_RUN), line
                assert all((ROOT / word).exists() for word in words if word.endswith(".py")), line

    def _prepare(self, text):
        if NEEDS_RAY.search(text):
            import ray

            self._fixture("cluster")
            self._monkeypatch.setattr(ray, "init", partial(ray.init, ignore_reinit_error=True))
        if "127.0.0.1:8000" in text:
            text = text.replace("http://127.0.0.1:8000", self._server().url)
        return text.replace("s3://bucket", self._bucket)

    def _server(self):
        return self._fixture("server").wait_ready()


def expand(word):
    """As a shell does."""
    return (re.fullmatch(r"[\w.]*\*[\w.]*", word) and sorted(map(str, Path().glob(word)))) or [word]


def as_case(page):
    on_ray = any(NEEDS_RAY.search(text) for _, text in examples(page))
    return pytest.param(page, id=page.name, marks=[pytest.mark.ray_pages] if on_ray else [])


@pytest.mark.parametrize("page", [as_case(page) for page in PAGES if any(examples(page))])
def test_examples_run_in_order(page, workspace, request, monkeypatch, capsys):
    reader = Reader(request, monkeypatch, workspace)
    try:
        for language, text in examples(page):
            assert language in ("python", "sh"), text
            getattr(reader, language)(text)
    finally:
        for value in reader.names.values():
            if isinstance(value, LLM):
                value.close()
    assert "failed rows" not in capsys.readouterr().err
