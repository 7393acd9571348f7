"""Matrix products in floats through PyTorch, by whichever of its libraries a CPU runs fastest."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ramet.kernels import launch

LARGEST_EXPONENT = 15  # Of a float16.
UNDERFLOW = 2.0**-25  # The most that a float16 loses of a value too small for it.
CHECKED_VALUES = 2**17  # At a time, so that they stay in the cache.


@dataclass(frozen=True, slots=True)
class Packed:
    """A float32 matrix that FBGEMM reads in 16 bits, and still multiplies in float32.

    Checkpoints in bf16 or fp16 fit float16 once a power of two fills its range: only values below
    2**-31 of a matrix's largest lose bits. Half the bytes make a decode about twice as fast.
    """

    halves: torch.ScriptObject
    scale: Tensor  # []

    def unpacked(self) -> Tensor:
        matrix: Tensor = torch.ops.quantized.linear_unpack_fp16(self.halves)[0]
        return matrix.mul_(self.scale)


@dataclass(eq=False, slots=True)
class Packable:
    matrix: Tensor  # [outputs, inputs]
    packed: Packed | None = None  # If it is there, it is read in place of `matrix`.


def pack(matrix: Tensor) -> Packed | None:
    """None if its values do not fit, or nothing would read them."""
    if not (scale := _scale_that_fits(matrix)):
        return None
    halves = torch.ops.quantized.linear_prepack_fp16(matrix / scale, None)
    return Packed(halves, matrix.new_tensor(scale))


def multiply_packable(x: Tensor, weight: Packable, bias: Tensor | None = None) -> Tensor:
    if (packed := weight.packed) is None:
        return multiply(x, weight.matrix, bias)
    product = torch.ops.quantized.linear_dynamic_fp16.default(x * packed.scale, packed.halves)
    return product if bias is None else product.add_(bias)


def _scale_that_fits(matrix: Tensor) -> float | None:
    if (
        launch.uses_triton(matrix)
        or matrix.dtype != torch.float32
        or torch.backends.quantized.engine not in ("x86", "fbgemm")
    ):
        return None
    least, most = matrix.aminmax()
    scale = math.ldexp(1, math.frexp(max(-least, most))[1] - LARGEST_EXPONENT)
    for run in matrix.view(-1).split(CHECKED_VALUES):
        scaled = run / scale
        if not (scaled - scaled.half()).abs_().max() <= UNDERFLOW:  # Nor with a NaN.
            return None
    return scale


def multiply(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """PyTorch gives float32 to MKL, which on AMD's AVX-512 is half as fast as oneDNN."""
    if x.is_cuda or x.dtype != torch.float32 or not torch.backends.mkldnn.is_available():
        return functional.linear(x, weight, bias)
    rows, is_avx2 = x.shape[0], torch.backends.cpu.get_cpu_capability() == "AVX2"
    if bias is None and rows <= (64 if is_avx2 else 4):
        # With few rows MKL streams the weight fastest, but it shares out only a batch.
        outputs, inputs = weight.shape
        bands = math.gcd(outputs, 4 * torch.get_num_threads())
        by_band = torch.bmm(x.expand(bands, -1, -1), weight.view(bands, -1, inputs).mT)
        return by_band.transpose(0, 1).flatten(1)
    if is_avx2:
        return functional.linear(x, weight, bias)
    # oneDNN compiles and keeps a kernel for each shape, so there must be few row counts.
    padding = -rows % (1 << max(rows.bit_length() - 4, 0))
    padded = functional.pad(x, (0, 0, 0, padding)) if padding else x
    product = torch.ops.mkldnn._linear_pointwise.default
    if 8 < rows <= 128 and bias is None:  # It copies its right side, so let that be the smaller.
        return product(weight, padded, None, "none", [], "").T[:rows].contiguous()
    result = product(padded, weight, bias, "none", [], "")
    return result[:rows] if padding else result
