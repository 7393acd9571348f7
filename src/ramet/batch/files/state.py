"""Says which job a journal belongs to, and decides whether a run goes on with it."""

import fcntl
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

from ramet.api.errors import InvalidInputError, RametError
from ramet.batch.config import FileOptions
from ramet.batch.files.journal import Counts, journal_files
from ramet.batch.files.output import Output

FORMAT_VERSION = 1

# Only while "running" is whatever lies at the output's place not this job's to replace.
Phase = Literal["running", "writing", "finished"]


class State:
    def __init__(self, output: Output, fingerprint: dict[str, Any]) -> None:
        self._output, self._fingerprint = output, fingerprint
        self._folder = output.state_folder
        self._file = self._folder / "job.json"
        self._phase: Phase = "running"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps a second run off a local output. The lock ends with this process."""
        self._folder.make_folder()
        if not self._folder.is_local:
            yield
            return
        with self._folder.doing("write in"):
            lock = Path(self._folder.path, "lock").open("w")  # noqa: SIM115
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise RametError(f"another job is writing {self._output.location}") from None
            except OSError:  # Lustre and some network mounts have no locks.
                pass
            yield

    def open(self, options: FileOptions) -> Counts | None:
        """Resumes, starts afresh or refuses. Returns the counts if nothing is left to do."""
        saved, output = self._load(options.overwrite), self._output
        finished = saved is not None and saved["phase"] == "finished"
        delivered = finished and output.is_whole()
        # A small job may have begun its output with no row saved.
        writing = saved is not None and saved["phase"] == "writing" and not options.overwrite
        begun = delivered or (writing and output.is_taken())
        if saved is None or not (begun or journal_files(self._folder)):
            self._start_afresh(options.overwrite)
            return None
        changes = self._changes(saved, options)
        discarded = finished and changes and not output.is_taken()  # Its output was deleted.
        if discarded or (options.overwrite and (changes or finished)):
            self._start_afresh(options.overwrite)
            return None
        if changes:
            raise InvalidInputError(
                f"{output.location} belongs to a job that differs in {', '.join(changes)}; "
                f"{_advice(changes)}. --overwrite discards its answers and runs every row again"
            )
        if delivered and not (options.retry_errors and saved["counts"]["errors"]):
            return Counts(**saved["counts"])
        if options.overwrite:
            output.remove()
        if options.overwrite or saved["phase"] != "running":
            self._phase = "writing"
        self._check_free()
        self._save(self._phase)
        return None

    def claim_output(self) -> None:
        self._check_free()
        self._save("writing")

    def finish(self, counts: Counts) -> None:
        """The journal is kept only for `retry_errors`."""
        self._save("finished", counts)
        if not counts.errors:
            self._drop_journal()

    def _start_afresh(self, overwrite: bool) -> None:
        if overwrite:
            self._output.remove()
        else:
            self._check_free()
        self._drop_journal()
        self._save("writing" if overwrite else "running")

    def _check_free(self) -> None:
        output = self._output
        if self._phase == "running" and output.is_taken():
            raise InvalidInputError(f"{output.location} exists; give --overwrite to replace it")

    def _changes(self, saved: dict[str, Any], options: FileOptions) -> list[str]:
        old, new = saved["fingerprint"], self._fingerprint
        names = {name for name in {*old, *new} if old.get(name) != new.get(name)}
        # A longer context is how over-long rows are mended.
        return sorted(names - {"max_model_len"} if options.retry_errors else names)

    def _drop_journal(self) -> None:
        for file in journal_files(self._folder).values():
            file.delete()

    def _load(self, overwrite: bool) -> dict[str, Any] | None:
        file = self._file
        if not file.exists():
            return None
        with file.doing("read"), file.system.open_input_stream(file.path) as stream:
            text = stream.read()
        try:
            saved: dict[str, Any] = json.loads(text)
            if saved["version"] == FORMAT_VERSION and saved["phase"] and saved["fingerprint"]:
                return saved
            fault = f"has format version {saved['version']}, which needs a newer Ramet"
        except (ValueError, KeyError, TypeError):
            fault = "is damaged"
        if overwrite:
            return None
        raise InvalidInputError(f"{file} {fault}; --overwrite starts the job again")

    def _save(self, phase: Phase, counts: Counts | None = None) -> None:
        state = {"version": FORMAT_VERSION, "phase": phase, "fingerprint": self._fingerprint}
        with self._file.replacing(self._folder) as stream:
            stream.write(json.dumps(state | {"counts": counts and asdict(counts)}).encode())
        self._phase = phase


def _advice(changes: list[str]) -> str:
    if "input" in changes:
        return (
            "its answers fit only the input as it was. To keep them, put mended or new rows in "
            "a file of their own, and run that to another output"
        )
    if "rows" in changes:
        return (
            "the release that began it split the same input into other rows, so its answers "
            "would not line up. Choose another output"
        )
    return "repeat that job's command, or choose another output"
