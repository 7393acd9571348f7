"""A grammar's token masks, one bit a token."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from ramet.kernels import launch

BLOCK = 2048


def apply_masks(logits: Tensor, masks: Tensor) -> None:
    """Each row of `masks` is the index of a row of `logits`, then int32 words of allowed bits."""
    if not launch.uses_triton(logits):
        apply_masks_plain(logits, masks)
        return
    vocabulary = logits.shape[1]
    _mask_kernel[(triton.cdiv(vocabulary, BLOCK), len(masks))](
        logits, masks, masks.shape[1], vocabulary, BLOCK
    )


def apply_masks_plain(logits: Tensor, masks: Tensor) -> None:
    for words in masks.numpy():
        allowed = np.unpackbits(words[1:].view(np.uint8), count=logits.shape[1], bitorder="little")
        logits[words[0]].masked_fill_(torch.from_numpy(allowed == 0), -torch.inf)


@triton.jit(do_not_specialize=["width"])
def _mask_kernel(logits_ptr, masks_ptr, width, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = masks_ptr + tl.program_id(1) * width
    words = tl.load(mask + 1 + tokens // 32, tokens < VOCABULARY, -1)
    cells = logits_ptr + tl.load(mask).to(tl.int64) * VOCABULARY + tokens
    tl.store(cells, -float("inf"), (words >> (tokens % 32)) & 1 == 0)
