"""A matrix product whose last steps are left to the kernel that reads it, which saves a pass."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor


@dataclass(frozen=True, slots=True)
class Product:
    values: Tensor  # [parts * rows, outputs], contiguous.
    parts: int = 1  # To be summed.
    row_scales: Tensor | None = None  # [rows] float32: to multiply by, as are the next.
    output_scales: Tensor | None = None  # [outputs] float32

    @property
    def arguments(self) -> tuple[Tensor, Tensor | None, Tensor | None, int]:
        """For a kernel to hand to `load_product`."""
        return self.values, self.row_scales, self.output_scales, self.parts

    def finished(self) -> Tensor:
        result = self.values
        if self.parts > 1:
            result = result.unflatten(0, (self.parts, -1)).sum(0)
        if self.row_scales is None or self.output_scales is None:
            return result
        return (result * self.row_scales[:, None] * self.output_scales).to(result.dtype)


@triton.jit
def load_product(
    product_ptr, row_scales_ptr, output_scales_ptr, PARTS: tl.constexpr,
    rows, row, columns, inside, OUTPUTS: tl.constexpr,
):  # fmt: skip
    """Some of one row in float32, with zeros where not `inside`."""
    total = tl.zeros(columns.shape, tl.float32)
    for part in tl.static_range(PARTS):
        cells = product_ptr + (part * rows + row) * OUTPUTS + columns
        total += tl.load(cells, inside, 0.0).to(tl.float32)
    if row_scales_ptr is not None:
        total *= tl.load(row_scales_ptr + row) * tl.load(output_scales_ptr + columns, inside, 0.0)
    return total
