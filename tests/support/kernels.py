"""Helpers for comparing a Triton kernel with its plain form."""

import dataclasses

import numpy as np
import pytest
import torch

from ramet.kernels.quantization import FP8
from ramet.kernels.row_state import FIELDS, ROW_STATE

# Triton's interpreter gets bfloat16 and FP8 wrong.
each_dtype = pytest.mark.parametrize(
    "dtype",
    [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)],
    ids=str,
)


def normal(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def assert_matches(actual, expected):
    tolerance = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}[actual.dtype]
    torch.testing.assert_close(
        actual.cpu().float(), expected.float(), atol=tolerance, rtol=tolerance
    )


each_eight_bits = pytest.mark.parametrize(
    "bits", [torch.int8, pytest.param(FP8, marks=pytest.mark.gpu)], ids=str
)


def moved(holder, device):
    """A copy of a dataclass of tensors on a device."""
    values = (getattr(holder, field.name) for field in dataclasses.fields(holder))
    return type(holder)(*(v.to(device, copy=True) if torch.is_tensor(v) else v for v in values))


def assert_rounds_alike(actual, actual_scales, expected, expected_scales):
    """Eight-bit values may fall on either side of a near-tie, but seldom, and by one step."""
    torch.testing.assert_close(actual_scales.cpu(), expected_scales, rtol=0.02, atol=0)
    step = 1 if expected.dtype == torch.int8 else expected.float().abs() / 8 + 2**-9
    steps = (actual.cpu().float() - expected.float()).abs() / step
    assert steps.max() <= 2
    assert steps.mean() < 0.25


def row_states(rows, **fields):
    states = np.zeros(rows, ROW_STATE)
    for name, values in ({"temperature": 1, "top_p": 1, "repetition_penalty": 1} | fields).items():
        states[name] = values
    return torch.from_numpy(states.view(np.int32).reshape(rows, FIELDS))


needs_fbgemm = pytest.mark.skipif(
    "fbgemm" not in torch.backends.quantized.supported_engines, reason="needs an x86 processor"
)
