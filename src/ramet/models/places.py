"""Allocates a model's tensors, and notes where each tensor of a checkpoint goes in them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ramet.api.errors import InvalidInputError, ModelError
from ramet.kernels.experts import Experts
from ramet.kernels.linear import Linear
from ramet.kernels.norm import Norm
from ramet.kernels.quantization import (
    FP8,
    LARGEST,
    SCALE_BLOCK,
    WIDTH_MULTIPLE,
    Format,
    Rows,
    convert,
    stored_as,
)
from ramet.models.published import Coding, Published

Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]


@dataclass(frozen=True, slots=True)
class Precision:
    activations: torch.dtype
    products: torch.dtype  # Both sides of a layer's matrix products.
    output: torch.dtype  # The output layer's weights.
    cache: torch.dtype
    rounds_published_inputs: bool = False  # What published eight-bit weights multiply.


@dataclass(frozen=True, slots=True)
class Place:
    """Where `part` of a checkpoint's tensor of `shape` is kept."""

    shape: tuple[int, ...]
    part: tuple[slice, ...]
    target: Rows
    dtype: torch.dtype  # What it is rounded to before any quantisation.
    coding: Coding | None = None  # If it was published in eight bits, and may come so again.

    def check(self, name: str, tensor: Tensor) -> None:
        if tensor.shape != self.shape:
            raise ModelError(
                f"weight {name} has shape {list(tensor.shape)}, "
                f"but the config needs {list(self.shape)}"
            )
        coded = self.coding and tensor.dtype == self.target.values.dtype
        if tensor.is_meta or not (coded or (tensor.is_floating_point() and tensor.itemsize > 1)):
            raise ModelError(
                f"weight {name} must hold floats of 16 bits or more, "
                f"not {tensor.dtype} on {tensor.device}"
            )

    def write(self, tensor: Tensor) -> None:
        values, scales, part = self.target.values, self.target.scales, tensor[self.part]
        if scales is None or tensor.itemsize == 1:
            direct = tensor.itemsize == 1 or values.dtype == self.dtype  # Needs no second copy.
            values.copy_(part if direct else part.to(self.dtype))
        elif len(values):
            self._quantise(part.to(values.device, self.dtype).contiguous(), scales)

    def _quantise(self, matrix: Tensor, scales: Tensor) -> None:
        values, (rows, width) = self.target.values, matrix.shape
        kind = self.coding.format if self.coding else values.dtype
        if not self.target.blockwise:
            convert(matrix, kind, self.target)
            return
        padded = functional.pad(matrix, (0, -width % SCALE_BLOCK))
        blocks = convert(padded.view(-1, SCALE_BLOCK), kind)
        assert blocks.scales is not None
        values.copy_(blocks.values.view(rows, -1)[:, :width])
        scales.copy_(blocks.scales.view(rows, -1))


@dataclass(frozen=True, slots=True)
class ScalePlace(Place):
    """A published weight's scales. Each row gets its own copy, so matrices stack and split."""

    rows_per_scale: int = 1

    def write(self, tensor: Tensor) -> None:
        scales, (outputs, inputs) = self.target.values, self.part
        table = tensor.to(scales).reshape(self.shape[0] if self.shape else 1, -1)
        rows = torch.arange(outputs.start, outputs.stop, device=scales.device)
        by_row = table[rows // self.rows_per_scale]
        if scales.ndim == 1:
            scales.copy_(by_row[:, 0])
        else:
            scales.copy_(by_row[:, inputs.start // SCALE_BLOCK :][:, : scales.shape[1]])


@dataclass(frozen=True, slots=True)
class Axis:
    """One side of a checkpoint's matrix, and this rank's part of it."""

    size: int
    part: slice

    @staticmethod
    def whole(size: int) -> "Axis":
        return Axis(size, slice(0, size))

    @property
    def kept(self) -> int:
        return int(self.part.stop - self.part.start)


class Places:
    def __init__(
        self, precision: Precision, allocate: Allocate, published: Published | None = None
    ) -> None:
        self._precision, self._allocate, self._published = precision, allocate, published
        self.by_name: dict[str, Place] = {}  # By Hugging Face name.

    def whole(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self._published:
            self._published.check_in_floats(name)
        tensor = self._allocate(shape, dtype)
        self.by_name[name] = Place(shape, (), Rows(tensor), dtype)
        return tensor

    def norm(self, name: str, width: int, epsilon: float) -> Norm:
        weight = self.whole(name + ".weight", (width,), self._precision.activations)
        return Norm(weight, epsilon)

    def linear(self, prefix: str, parts: dict[str, Axis], inputs: Axis, biased: bool) -> Linear:
        """One matrix for the checkpoint's `parts`, one above the other."""
        dtype = self._precision.activations
        codings = {prefix + name: self.coding_of(prefix + name) for name in parts}
        outputs = sum(axis.kept for axis in parts.values())
        weight, kind = self._matrix(codings, outputs, inputs)
        bias = self._allocate((outputs,), dtype) if biased else None
        start = 0
        for (name, coding), axis in zip(codings.items(), parts.values(), strict=True):
            run, start = slice(start, start + axis.kept), start + axis.kept
            shape, part, target = (
                (axis.size, inputs.size),
                (axis.part, inputs.part),
                weight.part(run),
            )
            self.by_name[f"{name}.weight"] = Place(shape, part, target, dtype, coding)
            if coding and target.scales is not None:
                self.by_name[coding.scale_name] = ScalePlace(
                    coding.scale_shape, part, Rows(target.scales), torch.float32,
                    rows_per_scale=coding.rows_per_scale,
                )  # fmt: skip
            if bias is not None:
                self.by_name[f"{name}.bias"] = Place(shape[:1], part[:1], Rows(bias[run]), dtype)
        unrounded = any(codings.values()) and not self._precision.rounds_published_inputs
        takes, one = dtype if unrounded else kind, None
        if takes == FP8 and weight.values.is_cuda:
            one = weight.values.new_ones((), dtype=torch.float32)
        # Where the ranks' results are summed, only the first adds the bias.
        return Linear(weight, None if inputs.part.start else bias, dtype, takes, one)

    def experts(self, prefix: str, total: int, held: range, hidden: int, inner: Axis) -> Experts:
        def stacked(names: tuple[str, ...], outputs: Axis, inputs: Axis) -> Linear:
            elsewhere = Axis(outputs.size, slice(0, 0))
            parts = {
                f"{expert}.{name}": outputs if expert in held else elsewhere
                for expert in range(total)
                for name in names
            }
            return self.linear(prefix, parts, inputs, biased=False)

        gate_and_up = stacked(("gate_proj", "up_proj"), inner, Axis.whole(hidden))
        return Experts(gate_and_up, stacked(("down_proj",), Axis.whole(hidden), inner), held, total)

    def coding_of(self, module: str) -> Coding | None:
        return self._published.coding_of(module) if self._published else None

    def _matrix(
        self, codings: dict[str, Coding | None], outputs: int, inputs: Axis
    ) -> tuple[Rows, Format]:
        name, coding = next(iter(codings.items()))
        kind = coding.format if coding else self._precision.products
        for other, its in codings.items():
            if (its and (its.format, its.blockwise)) != (coding and (kind, coding.blockwise)):
                raise ModelError(
                    f"{name} and {other} are quantised differently, but Ramet runs them as one"
                )
        if kind in LARGEST and (inputs.kept % WIDTH_MULTIPLE or outputs % WIDTH_MULTIPLE):
            raise ModelError(
                f"quantization needs widths that are multiples of {WIDTH_MULTIPLE}, "
                f"but {name} is {outputs} by {inputs.kept}"
            )
        values = self._allocate((outputs, inputs.kept), stored_as(kind))
        if not (coding and coding.blockwise):
            scales = self._allocate((outputs,), torch.float32) if kind in LARGEST else None
            return Rows(values, scales), kind
        if inputs.kept < inputs.size and inputs.kept % SCALE_BLOCK:
            advice = ", or set enable_expert_parallel" if ".experts." in name else ""
            raise InvalidInputError(
                f"each rank would hold {inputs.kept} columns of {name}, which cuts its blocks "
                f"of {SCALE_BLOCK}; lower tensor_parallel_size{advice}"
            )
        blocks = -(-inputs.kept // SCALE_BLOCK)
        return Rows(values, self._allocate((blocks, outputs), torch.float32).T), kind
