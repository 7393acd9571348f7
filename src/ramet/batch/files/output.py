"""A job's output: one file, or a folder of ordered parts and a marker."""

import re
from collections.abc import Iterable
from itertools import chain, islice

from ramet.api.errors import InvalidInputError
from ramet.batch.config import FileOptions, Format
from ramet.batch.files.finding import would_find
from ramet.batch.files.location import KNOWN_ENDINGS, Location
from ramet.batch.files.source import Source
from ramet.batch.files.writers import Writer

MARKER = "_SUCCESS"
_PART = re.compile(r"part-\d+\.(jsonl|parquet|csv|tsv)")


class Output:
    def __init__(self, given: str, source: Source, options: FileOptions) -> None:
        self.location = location = Location.parse(given)
        self._rows, self._rows_per_part = source.rows, options.rows_per_part
        named_folder = given.partition("?")[0].endswith("/") or "." not in location.name
        self.is_folder = location.is_folder() or named_folder
        chosen = (options.output_format or source.format) if self.is_folder else location.format
        if chosen is None or (chosen == "parquet" and location.compression):
            raise InvalidInputError(f"{location} must end in {KNOWN_ENDINGS}, or in / for a folder")
        self.format: Format = chosen
        # Readers of a folder of parts pass over names that begin with an underscore.
        self.state_folder = (
            location / "_state" if self.is_folder else location.parent / f".{location.name}.state"
        )
        self._check(source, options)

    def is_taken(self) -> bool:
        """Whether anything is there that a reader would take for rows."""
        if not self.is_folder:
            return self.location.exists()
        return any(file.format or file.name == MARKER for file in self.location.files())

    def is_whole(self) -> bool:
        return (self.location / MARKER if self.is_folder else self.location).exists()

    def remove(self) -> None:
        """Of a folder, only the marker and the parts."""
        if not self.is_folder:
            return self.location.delete()
        (self.location / MARKER).delete()
        for file in self.location.files():
            if _PART.fullmatch(file.name):
                file.delete()
        return None

    def write(self, writer: Writer, answers: Iterable[bytes]) -> None:
        if not self.is_folder:
            with self.location.replacing(self.state_folder) as stream:
                return writer.write(stream, answers)
        self.remove()
        rest, digits = iter(answers), max(5, len(str(self._rows // self._rows_per_part)))
        for number, first in enumerate(rest):
            part = self.location / f"part-{number:0{digits}}.{self.format}"
            with part.replacing(self.state_folder) as stream:
                writer.write(stream, chain([first], islice(rest, self._rows_per_part - 1)))
        with (self.location / MARKER).replacing(self.state_folder):
            return None

    def _check(self, source: Source, options: FileOptions) -> None:
        location = self.location
        if self.is_folder and location.exists() and not location.is_folder():
            raise InvalidInputError(f"{location} is a file, and must end in {KNOWN_ENDINGS}")
        if options.output_format not in (None, self.format):
            raise InvalidInputError(f"output_format is {options.output_format}, unlike {location}")
        if source.has_calls and self.format != "jsonl":
            raise InvalidInputError("an OpenAI Batch file is answered in JSONL")
        if location.system.type_name != source.location.system.type_name:
            return
        first = location / f"part-00000.{self.format}" if self.is_folder else location
        inside = would_find(source.location, first)  # The next run would read it.
        if inside or any(f"{file.path}/".startswith(f"{location.path}/") for file in source.files):
            raise InvalidInputError(f"the output {location} overlaps the input; put it elsewhere")
