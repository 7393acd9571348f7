"""Reads a file's lines and cells, as programs and spreadsheets write them."""

import csv
import gzip
import re
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path

from ramet.api.errors import InvalidInputError

Line = tuple[int, str]
Row = tuple[int, list[str]]

_OPEN_QUOTE = r'"[^"]*+(?:""[^"]*+)*+'
_STARTS_ROW = re.compile(r'[^\t"]*\t|"[^\t"]+"\t')
_LONGEST_CELL = 2**26
_NOT_UTF8 = re.compile("[\udc80-\udcff]")


def fault(path: Path, line: int, cause: str) -> InvalidInputError:
    return InvalidInputError(f"{path}, line {line}: {cause}")


def is_undecodable(line: str) -> bool:
    """Whether a line that was decoded with surrogateescape is in some other encoding."""
    return "\0" in line or not (line.isascii() or _NOT_UTF8.search(line) is None)


def read_lines(path: Path) -> Iterator[Line]:
    """Numbered from 1, without the blank ones. Raises if there are no others."""
    opener, empty = gzip.open if path.suffix.lower() == ".gz" else open, True
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):
                if is_undecodable(line):
                    raise fault(path, number, "not UTF-8; save it as UTF-8 (or name a gzip .gz)")
                if line.strip(' \t\n,;"'):  # A spreadsheet's blank row still has its separators.
                    empty = False
                    yield number, line.removesuffix("\n")
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidInputError(f"cannot read {path}: {cause}") from None
    if empty:
        raise InvalidInputError(f"{path} is empty")


def peek(lines: Iterator[Line]) -> tuple[str, Iterator[Line]]:
    first = next(lines)
    return first[1], chain([first], lines)


def separator_of(first_line: str) -> str | None:
    """A tab, or else the comma or semicolon that follows the first id."""
    if "\t" in first_line:
        return "\t"
    found = re.match(r"\s*[^\s,;]+\s*([,;])", first_line)
    return found[1] if found else None


def read_cells(lines: Iterable[Line], separator: str) -> Iterator[Row]:
    """A cell loses its quotes only if it is quoted from end to end, as spreadsheets do it."""
    cell = re.compile(
        rf'(?:^|{separator})(?:({_OPEN_QUOTE})" *(?={separator}|$)|([^{separator}]*))'
    )

    def is_stray(texts: list[str], cells: list[str]) -> bool:
        return any(map(_STARTS_ROW.match, texts[1:]))

    for number, texts, cells in split_rows(iter(lines), separator, is_stray):
        if cells is None:
            found = cell.findall(texts[0])
            cells = [quoted[1:].replace('""', '"') or bare for quoted, bare in found]
        yield number, [text.strip() for text in cells]


def allow_long_cells() -> None:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))


def split_rows(
    lines: Iterator[Line],
    separator: str,
    is_stray: Callable[[list[str], list[str]], bool] | None = None,
    spaced: bool = False,
) -> Iterator[tuple[int, list[str], list[str] | None]]:
    """Each row's number, lines and cells. A line with a stray quote has None for its cells.

    The csv module alone would let such a quote swallow the lines that follow, so they are read
    again. Two of them can pass for quoting: `is_stray` judges that by a row's lines and cells.
    """
    allow_long_cells()
    again: deque[Line] = deque()

    def feed(first: Line, used: list[Line]) -> Iterator[str]:
        line: Line | None = first
        while line:
            used.append(line)
            yield line[1] if line[1].endswith(("\r", "\n")) else f"{line[1]}\n"
            line = again.popleft() if again else next(lines, None)

    while line := again.popleft() if again else next(lines, None):
        number, text = line
        if not spaced and '"' not in text:
            yield number, [text], bare.split(separator) if (bare := text.rstrip("\r\n")) else []
            continue
        used: list[Line] = []
        reader = csv.reader(
            feed(line, used), delimiter=separator, skipinitialspace=spaced, strict=True
        )
        try:
            cells = next(reader)
        except csv.Error:
            cells = None
        texts = [text for _, text in used]
        if cells is None or (is_stray and is_stray(texts, cells)):
            again.extendleft(reversed(used[1:]))
            texts, cells = [text], None
        yield number, texts, cells


def column_name(cell: str) -> str:
    """So that "Query ID", "query-id" and "query_id" are one name."""
    return re.sub(r"[\s_-]", "", cell).lower()
