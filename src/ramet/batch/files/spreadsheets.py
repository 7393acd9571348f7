"""Reads CSV as spreadsheets save it. Every cell stays text, so that 007 is not 7."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator
from functools import cache
from itertools import chain, islice
from typing import TYPE_CHECKING

from ramet.api.errors import InvalidInputError
from ramet.batch.files.location import Location
from ramet.batch.files.records import ENCODING_ADVICE, Record, read_lines
from ramet.rerank.files.rows import Line, allow_long_cells, column_name, is_undecodable, split_rows

if TYPE_CHECKING:
    from _csv import Reader

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_LINES_ABOVE_HEADER = 20
_NO_NUMBER = re.compile(r"\D+")


def read_csv(file: Location, encoding: str, known: Collection[str]) -> Iterator[Record]:
    """The header is the first line that names a `known` column. Titles above it are skipped."""
    allow_long_cells()
    lines = _decoded(file, encoding)
    top = list(islice(lines, _LINES_ABOVE_HEADER))
    if not any(line.strip() for _, line in top):
        return
    place, end, separator, header = _find_header(file, top, known)
    spaced = f"{separator} " in top[place][1]  # As people type it: id, prompt
    width = len(next(_reader([text for _, text in top[place:end]], separator)))
    # Many programs write tabs between cells and quote nothing, so there a quote may be text.
    tabbed = separator == "\t" or (separator == _NO_SEPARATOR and file.format == "tsv")

    @cache
    def is_quoted() -> bool:
        rest = islice(_decoded(file, encoding), end, None)
        return '"' in top[place][1] or _shows_quoting(rest, width)

    def is_stray(texts: list[str], cells: list[str]) -> bool:
        return separator == "\t" and _could_be_rows(texts, cells, width) and not is_quoted()

    for number, texts, cells in split_rows(chain(top[end:], lines), separator, is_stray, spaced):
        if cells is None and tabbed and texts[0].count(separator) >= width - 1:
            cells = texts[0].rstrip("\r\n").split(separator)
        if cells is None:
            cause = f"a quote is out of place: {texts[0].strip()!r:.200}"
            yield Record(number, {}, f"{file.name}, line {number}: {cause}")
        elif any(cell.strip() for cell in cells) or cells == [""]:
            row = dict(zip(header, chain(cells, [""] * len(header)), strict=False))
            fault = None
            if extra := [cell for cell in cells[len(header) :] if cell.strip()]:
                cause = f"{len(cells)} cells, but the header has {len(header)}; left over"
                fault = f"{file.name}, line {number}: {cause}: {extra!r:.200}"
            yield Record(number, row, fault)


def _decoded(file: Location, encoding: str) -> Iterator[Line]:
    for number, line in read_lines(file, encoding):
        if is_undecodable(line):
            raise InvalidInputError(f"{file}, line {number}: not {encoding}; {ENCODING_ADVICE}")
        yield number, line


def _find_header(
    file: Location, top: list[Line], known: Collection[str]
) -> tuple[int, int, str, list[str]]:
    """Its first line's place and the place after its last, the separator and the names."""
    wanted, texts = set(map(column_name, known)), [line for _, line in top]
    for place, (number, _) in enumerate(top):
        readers = {mark: _reader(texts[place:], mark) for mark in _SEPARATORS}
        splits = {mark: next(reader) for mark, reader in readers.items()}
        fitting = [mark for mark in splits if wanted & set(map(column_name, splits[mark]))]
        if not fitting:
            continue
        separator = max(fitting, key=lambda mark: len(splits[mark]))
        names = [cell.strip() for cell in splits[separator]]
        above = next(_reader(texts[place - 1 : place], separator), []) if place else []
        if 1 < len(names) == len(above) and all(map(str.strip, above)):
            break  # No title is that full, so this is a row that happens to hold the word.
        end = place + readers[separator].line_num
        if len(names) == 1:  # Nothing says which marks its writer would have quoted.
            separator = _NO_SEPARATOR
        while not names[-1]:
            names.pop()
        names = [name or f"column_{column}" for column, name in enumerate(names, 1)]
        if twice := [name for name, count in Counter(names).items() if count > 1]:
            raise InvalidInputError(f"{file}, line {number}: two columns are named {twice[0]!r}")
        return place, end, separator, names
    raise InvalidInputError(
        f"{file} has no header with {' or '.join(map(repr, known))}; it begins with "
        f"{top[0][1].strip()!r:.100}. --template makes a prompt from other columns"
    )


def _reader(texts: list[str], separator: str) -> "Reader":
    return csv.reader(texts, delimiter=separator, skipinitialspace=True)


def _could_be_rows(texts: list[str], cells: list[str], width: int) -> bool:
    """Whether the lines that quotes made into these cells are whole rows if quotes are text."""
    fits = len(cells) == width
    if '"' not in texts[0] or (fits and (len(texts) == 1 or any('"' in cell for cell in cells))):
        return False

    def is_row(text: str) -> bool:
        own = text.rstrip("\r\n").split("\t")
        # An indented line is more likely code in a cell, and a column of numbers has no words.
        pairs = zip(cells if fits else (), own, strict=False)
        odd = any(cell.isdigit() and _NO_NUMBER.fullmatch(other) for cell, other in pairs)
        return len(own) == width and not odd and bool(own[0] or not cells[0])

    whole = [is_row(text) for text in texts if text.strip()]
    ends_in_a_cell = fits and not whole[-1]
    return whole[0] and not ends_in_a_cell and sum(whole) > 0.75 * len(whole)  # Some may be ragged.


def _shows_quoting(lines: Iterator[Line], width: int) -> bool:
    """Whether a TSV has no quote out of place, and a row that only quoting explains."""
    shown = False
    for _, texts, cells in split_rows(lines, "\t"):
        if cells is None:
            return False
        escaped = '""' in texts[0] and any('"' in cell for cell in cells)
        if escaped or len(texts) > 1 or any("\t" in cell for cell in cells):
            shown = shown or not _could_be_rows(texts, cells, width)
    return shown
