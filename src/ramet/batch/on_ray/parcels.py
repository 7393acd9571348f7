"""A batch travels between stages as one cell, so that Ray neither splits it nor guesses types."""

import pickle
from dataclasses import dataclass

import pyarrow as pa
from ray import cloudpickle

from ramet.api.errors import RametError
from ramet.batch.work import Work

_COLUMN = "ramet_parcel"


@dataclass(slots=True)
class Parcel:
    works: list[Work]
    inputs: pa.Table | None = None  # A dataset's own columns, which no stage touches.
    number: int = 0
    # What ends the job. It is raised by the last stage, since Ray would bury it in tracebacks.
    fault: RametError | None = None


def pack(*parcels: Parcel) -> pa.Table:
    """A row may hold instances of a script's own classes, which plain pickle cannot find."""
    return pa.table({_COLUMN: pa.array(map(cloudpickle.dumps, parcels), pa.large_binary())})


def unpack(block: pa.Table) -> list[Parcel]:
    return [pickle.loads(cell) for cell in block[_COLUMN].to_pylist()] if len(block) else []
