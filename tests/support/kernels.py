"""Helpers for comparing a Triton kernel with its plain form."""

import numpy as np
import pytest
import torch

from ramet.kernels.row_state import FIELDS, ROW_STATE

# Triton's interpreter gets bfloat16 wrong.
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


def row_states(rows, **fields):
    states = np.zeros(rows, ROW_STATE)
    for name, values in ({"temperature": 1, "top_p": 1, "repetition_penalty": 1} | fields).items():
        states[name] = values
    return torch.from_numpy(states.view(np.int32).reshape(rows, FIELDS))
