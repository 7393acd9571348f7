"""A grammar's token masks, one bit a token."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from ramet.kernels import launch

BLOCK = 2048


def apply_masks(logits: Tensor, rows: Tensor, masks: Tensor) -> None:
    """For each of some `rows` of `logits`, `masks` has int32 words of allowed bits."""
    if not launch.uses_triton(logits):
        apply_masks_plain(logits, rows, masks)
        return
    vocabulary = logits.shape[1]
    _mask_kernel[(triton.cdiv(vocabulary, BLOCK), len(masks))](
        logits, rows, masks, masks.shape[1], vocabulary, BLOCK
    )


def apply_masks_plain(logits: Tensor, rows: Tensor, masks: Tensor) -> None:
    for row, words in zip(rows.tolist(), masks.numpy(), strict=True):
        allowed = np.unpackbits(words.view(np.uint8), count=logits.shape[1], bitorder="little")
        logits[row].masked_fill_(torch.from_numpy(allowed == 0), -torch.inf)


@triton.jit(do_not_specialize=["width"])
def _mask_kernel(
    logits_ptr, rows_ptr, masks_ptr, width, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr
):
    tokens, mask = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1)
    words = tl.load(masks_ptr + mask * width + tokens // 32, tokens < VOCABULARY, -1)
    cells = logits_ptr + tl.load(rows_ptr + mask).to(tl.int64) * VOCABULARY + tokens
    tl.store(cells, -float("inf"), (words >> (tokens % 32)) & 1 == 0)
