"""Finds the files that an input names."""

import re
from fnmatch import fnmatchcase
from urllib.parse import unquote

from ramet.api.errors import InvalidInputError
from ramet.batch.files.location import KNOWN_ENDINGS, Location

_WILDCARD = re.compile(r"[*?\[]")
_ALL = ["**", "*"]
_PARTITION = re.compile(r"([^=]+)=(.*)")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def find_files(given: Location) -> list[Location]:
    """The file, or a folder's or a glob's files by name, with 2 before 10. All of one format."""
    if given.is_folder():
        files = [file for file in _matches(given, _ALL) if file.format]
        files = [file for file in files if not file.name.endswith(".json")] or files  # Metadata.
    elif given.exists():
        files = [given]
    elif _WILDCARD.search(given.path):
        files = _matches(*_split_glob(given))
    else:
        raise InvalidInputError(f"{given} does not exist")
    if not files:
        raise InvalidInputError(f"{given} has no {KNOWN_ENDINGS} files")
    for file in files:
        if file.format is None:
            raise InvalidInputError(f"{file} must end in {KNOWN_ENDINGS}")
        if file.format != files[0].format:
            raise InvalidInputError(f"{files[0]} and {file} differ in format; choose with a glob")
    return sorted(files, key=_natural_order)


def would_find(given: Location, file: Location) -> bool:
    """Whether a file would be taken as input, if it were there."""
    if given.is_folder():
        return _is_match(given, _ALL, file)
    return file.path == given.path or _is_match(*_split_glob(given), file)


def partition_values(given: Location, file: Location) -> dict[str, str | None]:
    """The columns that Hive, Spark and pandas keep in the names of `key=value` folders.

    PyArrow's parser must either be told the keys or guess types, which makes 7 of 007.
    """
    if file.path == given.path:
        return {}
    root = given if file.path.startswith(f"{given.path}/") else _split_glob(given)[0]
    pairs = filter(None, map(_PARTITION.fullmatch, _names_below(root, file)[:-1]))
    return {unquote(at[1]): None if at[2] == _NULL_PARTITION else unquote(at[2]) for at in pairs}


def _names_below(root: Location, file: Location) -> list[str]:
    return file.path[len(root.path) + 1 :].split("/")


def _split_glob(given: Location) -> tuple[Location, list[str]]:
    root = _WILDCARD.split(given.path)[0].rpartition("/")[0]
    return Location(given.system, root), given.path[len(root) + 1 :].split("/")


def _matches(root: Location, pattern: list[str]) -> list[Location]:
    files = root.files(recursive=len(pattern) > 1 or pattern == ["**"])
    return [file for file in files if _is_match(root, pattern, file)]


def _is_match(root: Location, pattern: list[str], file: Location) -> bool:
    """Names that begin with a dot or an underscore are other programs' bookkeeping."""
    names = _names_below(root, file)
    # As in Spark, _key=value is a partition.
    plain = [name for name in names[:-1] if not (name.startswith("_") and "=" in name)]
    hidden = any(name.startswith((".", "_", "~$")) for name in [*plain, names[-1]])
    return file.path.startswith(f"{root.path}/") and not hidden and _fits(names, pattern)


def _fits(names: list[str], pattern: list[str]) -> bool:
    if not pattern:
        return not names
    if pattern[0] == "**":
        return any(_fits(names[skip:], pattern[1:]) for skip in range(len(names) + 1))
    return bool(names) and fnmatchcase(names[0], pattern[0]) and _fits(names[1:], pattern[1:])


def _natural_order(file: Location) -> list[str | int]:
    pieces = re.split(r"(\d+)", file.path)
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)]
