"""The forms in which new weights can be given."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

from torch import Tensor

from ramet.api.errors import InvalidInputError, ModelError
from ramet.api.options import ModelOptions
from ramet.models.checkpoint import read_weights, weight_files
from ramet.models.spec import ModelSpec, read_spec

NamedTensors = Iterable[tuple[str, Tensor]]
WeightSource = NamedTensors | Mapping[str, Tensor] | str | os.PathLike[str]


def normalise(weights: WeightSource) -> Path | list[tuple[str, Tensor]] | NamedTensors:
    """A folder, a list of pairs that are all at hand, or else an iterator that is yet unread."""
    if isinstance(weights, str | os.PathLike):
        if not (folder := Path(weights).expanduser()).is_dir():
            raise ModelError(f"weights {os.fspath(weights)!r} is not a folder")
        return folder
    return named_pairs(weights)


def named_pairs(weights: NamedTensors | Mapping[str, Tensor]) -> NamedTensors:
    if isinstance(weights, Mapping):
        return list(weights.items())
    if not isinstance(weights, Iterable):
        raise InvalidInputError(
            "weights must be a mapping or pairs of a name and a tensor, "
            f"such as model.state_dict(), not a {type(weights).__name__}"
        )
    pairs = map(_as_pair, weights)
    return list(pairs) if isinstance(weights, Collection) else pairs


class Checkpoint:
    """A folder's tensors, which can be read more than once."""

    def __init__(self, folder: Path, running: ModelSpec, options: ModelOptions) -> None:
        self._files = weight_files(folder)
        if not (folder / "config.json").exists():
            return
        # A model with fewer layers, or another rotary base, would fit tensor by tensor.
        if what := running.difference_from(read_spec(folder, options)):
            raise ModelError(f"{folder} holds another model: its config gives other {what}")

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        return read_weights(self._files)


def _as_pair(item: object) -> tuple[str, Tensor]:
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise InvalidInputError(
            f"weights must be pairs of a name and a tensor, but one is a {type(item).__name__}"
        )
    return item[0], item[1]
