"""Time each feature through each interface, as a ratio to the engine's own time.

    python benchmarks/interfaces.py qwen3-0.6b

The engine's own time is the device's, from `stats()` in the run of `LLM` with token ids. The other
interfaces take text and return it. `AsyncLLM` and HTTP get a call for each prompt, or for each 100
short ones. Starting an engine is never timed, nor is an HTTP client's parsing of its replies.
Engines start two at a time, each with 0.45 of a GPU, which holds any case at the 0.6B shape.
They warm up together, and then run in turn. The table goes to standard output, a row at a time.
Exits with 1 if a run fails, or a large one is above a ratio of 1.25.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import psutil

import interface_runs as runs
from interface_cases import CASES, Size, make_work, one_token_words
from over_http import MOST_RATIO, SPAWN, model_folder, write_tokenizer

ENGINES = {
    runs.blocking: {"ids": "`LLM`, ids", "text": "`LLM`, text"},
    runs.asynchronous: {"async": "`AsyncLLM`"},
    runs.served: {"http": "HTTP", "streams": "HTTP streams"},
    runs.in_files: {"batch": "`ramet batch`"},
    runs.on_ray: {"ray": "Ray"},
}
TITLES = {name: title for titles in ENGINES.values() for name, title in titles.items()}
SIZES = ("small", "large")
SAMPLING_SECONDS = 0.02


class Result(NamedTuple):
    timing: runs.Timing | str  # Or what the table says in its place.
    added_mib: float = 0.0  # Resident memory at its peak, above that at the run's start.


def size_of(given: argparse.Namespace, case: str, size: str) -> Size:
    return getattr(CASES[case], size).scaled(given.scale, given.token_scale)


def run_all(engine, names: list[str], given: argparse.Namespace, parent) -> None:
    """In a process of its own. Once warm it sends a process id, and then runs what is asked."""

    def prepared(name: str, size: str, case_name: str):
        case, wanted = CASES[case_name], size_of(given, case_name, size)
        case = case._replace(prompts_per_call=given.prompts_per_call or case.prompts_per_call)
        work = make_work(case, wanted, words, f"{name} {size} {case_name}")
        return partial(attempt, interfaces[name], work, wanted.requests * wanted.output_tokens)

    with ThreadPoolExecutor(1) as thread, ExitStack() as stack:
        finding = thread.submit(one_token_words, Path(given.options["tokenizer"]))
        pid, interfaces = stack.enter_context(engine(given.options, given.scratch))
        words = finding.result()
        for name, case_name in product(names, given.cases):
            prepared(name, "warm_up", case_name)()
        parent.send(pid)
        with suppress(EOFError):
            while True:
                run = prepared(*parent.recv())
                parent.send(None)
                parent.recv()  # Its memory has been read.
                parent.send(run())


def attempt(interface, work, tokens: int) -> runs.Timing | str:
    try:
        timing = interface(work)
        assert timing is None or timing.generated_tokens == tokens, timing
    except Exception:
        traceback.print_exc()
        return "failed"
    return timing or "none"


def family(pid: int) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    return []


def resident_mib(processes: list[psutil.Process]) -> float:
    total = 0
    for process in processes:
        with suppress(psutil.Error):  # It has ended.
            total += process.memory_info().rss
    return total / 2**20


class Child:
    """An engine's process. One that ends or hangs costs only its own rows."""

    def __init__(self, engine, names: list[str], given: argparse.Namespace) -> None:
        self.names, self._patience, self._pid = names, given.patience, None
        self._pipe, theirs = SPAWN.Pipe()
        self._process = SPAWN.Process(target=run_all, args=(engine, names, given, theirs))
        self._process.start()
        theirs.close()

    def wait_until_warm(self) -> None:
        with self._or_lost():
            self._pid = self._next()

    def run(self, *which: str) -> Result:
        """Watched from outside, where sampling the memory takes no interpreter lock from it."""
        with self._or_lost():
            if self._pid:
                self._pipe.send(which)
                self._next()
                processes = family(self._pid)
                levels = [resident_mib(processes)]
                self._pipe.send(None)
                timing = self._next(lambda: levels.append(resident_mib(processes)))
                return Result(timing, max(levels) - levels[0])
        return Result("failed")

    def close(self, patience: float = 10) -> None:
        """Leaves no process behind, so that the next engines find the device empty."""
        members = family(self._process.pid) if self._process.is_alive() else []
        self._pipe.close()
        self._process.join(patience)
        for member in members:
            with suppress(psutil.Error):
                member.kill()
        self._process.join()

    def _next(self, meanwhile=lambda: None):
        deadline = time.monotonic() + self._patience
        while not self._pipe.poll(SAMPLING_SECONDS):
            meanwhile()
            if time.monotonic() > deadline:
                raise TimeoutError
        return self._pipe.recv()

    @contextmanager
    def _or_lost(self):
        try:
            yield
        except (EOFError, OSError) as error:
            note(f"{' and '.join(self.names)} has ended or hangs: {error!r}")
            self._pid = None
            self.close(patience=0)


def measure(given: argparse.Namespace) -> Iterator[tuple[str, str, dict[str, Result]]]:
    """Each interface and size, with its results by case."""
    asked = {"ids", *given.interfaces}
    wanted = [(engine, [n for n in titles if n in asked]) for engine, titles in ENGINES.items()]
    wanted = [(engine, names) for engine, names in wanted if names]
    for first in range(0, len(wanted), given.together):
        children = [Child(*each, given) for each in wanted[first : first + given.together]]
        try:
            for child in children:
                child.wait_until_warm()
            for child in children:
                for name, size in product(child.names, SIZES):
                    results = {}
                    for case in given.cases:
                        results[case] = child.run(name, size, case)
                        if size == "large":
                            note(f"{name} {case}: {results[case].timing}")
                    yield name, size, results
        finally:
            with ThreadPoolExecutor() as threads:
                list(threads.map(Child.close, children))


def note(text: str) -> None:
    print(f"{time.time() - psutil.Process().create_time():4.0f} s: {text}", file=sys.stderr)


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def print_table(given: argparse.Namespace, rows: Iterator) -> bool:
    """Returns whether every run ended, and every large one within `MOST_RATIO`."""
    print_row("Time over the engine's", "Size", *given.cases)
    print("|---" * (2 + len(given.cases)) + "|")
    for size in SIZES:
        shapes = ("{:,} x ({:,} + {})".format(*size_of(given, case, size)) for case in given.cases)
        print_row("Requests x (prompt + output)", size, *shapes)
    own, short, passed = {}, {}, True
    for name, size, results in rows:
        timings = {case: r.timing for case, r in results.items() if not isinstance(r.timing, str)}
        if name == "ids":
            own[size] = {case: timing.device_seconds for case, timing in timings.items()}
            both = {
                case: f"{t.device_seconds:.3f} ({t.seconds:.3f})" for case, t in timings.items()
            }
            print_row("Engine's seconds (wall)", size, *(both.get(c, "failed") for c in results))
        ratios = {c: t.seconds / own[size][c] for c, t in timings.items() if c in own[size]}
        cells = {case: str(result.timing) for case, result in results.items()}
        cells |= {case: f"{timing.seconds:.3f} s" for case, timing in timings.items()}
        cells |= {case: f"{ratio:.2f}" for case, ratio in ratios.items()}
        print_row(TITLES[name], size, *cells.values())
        passed &= "failed" not in cells.values()
        passed &= size == "small" or max(ratios.values(), default=0) <= MOST_RATIO
        if "short" in timings:
            short.setdefault(name, []).append(results["short"])
    print_growth({name: pair for name, pair in short.items() if len(pair) == len(SIZES)})
    return passed


def print_growth(short: dict[str, list[Result]]) -> None:
    if short:
        print("\nFrom the small to the large number of short requests:\n")
    for name, (small, large) in short.items():
        seconds = f"{small.timing.seconds:.2f} to {large.timing.seconds:.2f} s"
        memory = f"{small.added_mib:.0f} to {large.added_mib:.0f} MiB of added host memory"
        print(f"- {TITLES[name]}: {seconds}, and {memory}")


def help_seconds() -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "ramet", "--help"], stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", help="a shape, such as qwen3-0.6b, or a model's folder")
    add("--tokenizer", type=Path, help="a folder. Default: the model's, or else a made-up one")
    add("--cases", nargs="+", choices=CASES, default=list(CASES))
    usual = ["text", "async", "http", "batch"]
    add("--interfaces", nargs="+", choices=TITLES, default=usual, help="ids always runs")
    add("--scale", type=float, default=1.0, help="multiplies the numbers of requests")
    add("--token-scale", type=float, default=1.0, help="multiplies prompts' and outputs' lengths")
    add("--prompts-per-call", type=int, help="through AsyncLLM and HTTP, in every case")
    add("--options", type=json.loads, default={}, help="engine options, as JSON")
    add("--together", type=int, default=2, help="engines that start at once and share a GPU")
    add("--patience", type=float, default=90, help="seconds for an engine's start or a run")
    given = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        given.scratch, folder = Path(scratch), model_folder(given.model)
        tokenizer = given.tokenizer or folder
        if not (given.tokenizer or (folder / "tokenizer.json").exists()):
            last_token = json.loads((folder / "config.json").read_text())["eos_token_id"]
            tokenizer = write_tokenizer(given.scratch, last_token + 1)
        share = {"gpu_memory_utilization": 0.9 / given.together}
        given.options = share | given.options | {"model": str(folder), "tokenizer": str(tokenizer)}
        passed = print_table(given, measure(given))
    print(f"\n`ramet --help` takes {min(help_seconds() for _ in range(3)):.2f} s.")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
