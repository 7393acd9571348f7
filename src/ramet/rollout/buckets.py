"""Packs named tensors into one reused block of bytes, so that many travel in each exchange."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ramet.api.errors import InvalidInputError

DEFAULT_BUCKET_BYTES = 2**29
ALIGNMENT = 256  # As PyTorch's own allocations have at least, so the same kernels serve the views.


@dataclass(frozen=True, slots=True)
class Piece:
    """A tensor in a bucket, or a run of the bytes of one that is larger than a bucket."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    in_tensor: slice
    in_bucket: slice


def check_bucket_bytes(size: int) -> None:
    if not isinstance(size, int) or size < ALIGNMENT:
        raise InvalidInputError(f"bucket_bytes must be {ALIGNMENT} or more, not {size!r}")


def check_whole(name: str, tensor: Tensor) -> None:
    if type(tensor) not in (Tensor, torch.nn.Parameter):
        raise InvalidInputError(
            f"weight {name!r} is a {type(tensor).__name__}, not a whole tensor; "
            "trainer_weights(model) gathers shards"
        )
    if tensor.is_meta:
        raise InvalidInputError(f"weight {name!r} is on meta, and holds no values")


def pack(weights: Iterable[tuple[str, Tensor]], bucket: Tensor) -> Iterator[list[Piece]]:
    """Fills `bucket` again and again. Ask for the next only once every reader is done with it.

    Each tensor is copied before the next is asked for, so a trainer may gather into one buffer.
    """
    pieces: list[Piece] = []
    used, capacity = 0, len(bucket)
    for name, tensor in weights:
        check_whole(name, tensor)
        source = tensor.detach().contiguous().view(-1).view(torch.uint8)
        for start in range(0, max(len(source), 1), capacity):
            run = slice(start, min(start + capacity, len(source)))
            size = run.stop - run.start
            if used + size > capacity:
                _await_copies(bucket)
                yield pieces
                pieces, used = [], 0
            place = slice(used, used + size)
            bucket[place].copy_(source[run])
            pieces.append(Piece(name, tensor.dtype, tuple(tensor.shape), run, place))
            used += size + -size % ALIGNMENT
    if pieces:
        _await_copies(bucket)
        yield pieces


class Unpacker:
    """Reads one update's buckets, in order."""

    def __init__(self) -> None:
        self._joined = torch.empty(0)  # What has arrived of a tensor that is larger than a bucket.

    def unpack(self, pieces: list[Piece], bucket: Tensor) -> list[tuple[str, Tensor]]:
        """The tensors that are now complete. Most are views, valid until the bucket is refilled."""
        weights = []
        for piece in pieces:
            data, total = bucket[piece.in_bucket], math.prod(piece.shape) * piece.dtype.itemsize
            if len(data) < total:
                if piece.in_tensor.start == 0:
                    self._joined = bucket.new_empty(total)
                self._joined[piece.in_tensor].copy_(data)
                if piece.in_tensor.stop < total:
                    continue
                data, self._joined = self._joined, torch.empty(0)
            weights.append((piece.name, data.view(piece.dtype).view(piece.shape)))
        _await_copies(bucket)
        return weights


def _await_copies(bucket: Tensor) -> None:
    """Another process's streams know nothing of ours."""
    if bucket.is_cuda:
        torch.cuda.current_stream(bucket.device).synchronize()
