"""The answers so far, saved in the order in which they ended."""

import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ramet.api.errors import RametError
from ramet.batch.files.location import Location
from ramet.batch.work import Row
from ramet.protocol.json_text import write_json

SAVE_SECONDS = 10.0
_NAME = re.compile(r"rows-(\d+)\.parquet")
_SCHEMA = pa.schema(
    {
        "row": pa.int64(),
        "failed": pa.bool_(),
        "input_tokens": pa.int64(),
        "generated_tokens": pa.int64(),
        "answer": pa.large_string(),
    }
)
_MISSING, _ANSWERED, _FAILED = range(3)


class Entry(NamedTuple):
    row: int
    failed: bool
    input_tokens: int
    generated_tokens: int
    answer: Row  # Written as JSON only on its way to a file, so that it is never held twice.


@dataclass(slots=True)
class Counts:
    rows: int = 0
    errors: int = 0
    input_tokens: int = 0
    generated_tokens: int = 0


def journal_files(folder: Location) -> dict[int, Location]:
    """By their numbers, in order."""
    found = {int(name[1]): file for file in folder.files() if (name := _NAME.fullmatch(file.name))}
    return dict(sorted(found.items()))


class Journal:
    """A row's latest entry is the one that counts. Memory is one byte for each row."""

    def __init__(
        self, folder: Location, rows: int, most_unsaved: int, check: Callable[[], None]
    ) -> None:
        """`check` is called before each save, and raises if the entries cannot be trusted."""
        self._folder, self._most_unsaved, self._check = folder, most_unsaved, check
        self._status = np.full(rows, _MISSING, np.uint8)
        self._input_tokens = self._generated_tokens = 0
        self._first_rows: dict[int, int] = {}  # By file.
        self._unsaved: list[Entry] = []
        self._counted = 0  # Of the unsaved.
        self._saved_at = time.monotonic()
        pa.array([0]).to_numpy()  # PyArrow imports pandas on first use, which rows would wait for.
        for number in journal_files(folder):
            columns = self._read(number, _SCHEMA.names[:-1]).columns
            self._count(*(column.to_numpy() for column in columns))
            self._first_rows[number] = int(columns[0].to_numpy().min())

    def counts(self) -> Counts:
        self._count_unsaved()
        rows, errors = np.count_nonzero(self._status), np.count_nonzero(self._status == _FAILED)
        return Counts(int(rows), int(errors), self._input_tokens, self._generated_tokens)

    def wanted(self, retry_errors: bool) -> bytes:
        """A byte for each row, which is 1 if it has yet to run."""
        return (self._status != _ANSWERED if retry_errors else self._status == _MISSING).tobytes()

    def add(self, entries: list[Entry]) -> None:
        self._unsaved += entries
        overdue = time.monotonic() - self._saved_at > SAVE_SECONDS
        if overdue or len(self._unsaved) >= self._most_unsaved:
            self.save()

    def save(self) -> None:
        if not self._unsaved:
            return
        self._check()
        *columns, answers = zip(*self._unsaved, strict=True)
        table = pa.table([*map(list, columns), [*map(write_json, answers)]], schema=_SCHEMA)
        number = next(reversed(self._first_rows), -1) + 1
        with self._file(number).replacing(self._folder) as stream:
            pq.write_table(table, stream, use_dictionary=False, write_page_checksum=True)
        self._count_unsaved()
        self._first_rows[number] = min(columns[0])
        self._unsaved, self._counted, self._saved_at = [], 0, time.monotonic()

    def in_order(self) -> Iterator[bytes]:
        """Every row's answer, saved or not. A file is only read once its first row is due."""
        unread = sorted(self._first_rows, key=self._first_rows.__getitem__, reverse=True)
        unsaved = {entry.row: entry.answer for entry in self._unsaved}
        held: dict[int, tuple[int, bytes]] = {}
        for row in range(len(self._status)):
            while unread and self._first_rows[unread[-1]] <= row:
                rows, texts = self._read(number := unread.pop(), ["row", "answer"]).columns
                answers = texts.cast(pa.large_binary()).to_pylist()
                for index, answer in zip(rows.to_pylist(), answers, strict=True):
                    if index not in held or held[index][0] <= number:
                        held[index] = number, answer
            saved = held.pop(row, None)
            if row in unsaved:
                yield write_json(unsaved[row])
            elif saved:
                yield saved[1]
            else:
                raise RametError(f"row {row} is missing from {self._folder}; run the job again")

    def _file(self, number: int) -> Location:
        return self._folder / f"rows-{number:06}.parquet"

    def _read(self, number: int, columns: list[str]) -> pa.Table:
        file = self._file(number)
        try:
            with file.doing("read"), file.system.open_input_file(file.path) as stream:
                parquet = pq.ParquetFile(stream, page_checksum_verification=True)
                return parquet.read(columns, use_threads=False)
        except RametError as error:
            raise RametError(f"{error}. If it is damaged, delete it: its rows run again") from None

    def _count_unsaved(self) -> None:
        if new := self._unsaved[self._counted :]:
            *columns, _ = zip(*new, strict=True)
            self._count(*map(np.array, columns))
            self._counted = len(self._unsaved)

    def _count(
        self, rows: np.ndarray, failed: np.ndarray, inputs: np.ndarray, generated: np.ndarray
    ) -> None:
        self._status[rows] = np.where(failed, _FAILED, _ANSWERED)
        self._input_tokens += int(inputs.sum())
        self._generated_tokens += int(generated.sum())
