"""Work-list attention in plain PyTorch: the CPU path, and the kernel's reference."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from ramet.kernels.attention_work import AttentionRule, AttentionWork
from ramet.kernels.kv_cache import LayerCache
from ramet.kernels.selection import Selection, select, selection_of
from ramet.kernels.work_list import WHOLE

MASKED = -1e30  # Finite, so that a part with nothing in view has no weight and is not NaN.
MAX_BATCHED_PAIRS = 4096  # An item with more queries times keys is worth a call of its own.


@dataclass(frozen=True, slots=True)
class _Batch:
    """Items of about one size, padded to the largest. Each query of an item has an entry."""

    mask: Tensor  # [items, 1, queries * group, keys]
    queries: Selection  # [entries]
    slots: Selection  # [items * keys]


@dataclass(frozen=True, slots=True)
class _Layout:
    """Entries are numbered through the batches in turn."""

    batches: list[_Batch]
    wholes: Selection  # [queries]: the entry of each that has only one.
    parts: Tensor  # [merges, most parts]: their entries.


class PlainAttention:
    """One step's attention. The indices and masks that it builds serve every layer."""

    def __init__(self, work: AttentionWork) -> None:
        self._work = work
        _, items, merges = work.work_list.sizes.tolist()
        self._items = work.work_list.items[:items].long()
        self._layouts: dict[int | None, _Layout] = {}
        self._merged, first, end = work.work_list.merges[:merges].long().T
        counts = end - first
        place = torch.arange(int(counts.max()) if merges else 0)
        self._is_padding = (place >= counts[:, None])[..., None, None]
        self._parts = work.work_list.parts[torch.minimum(first[:, None] + place, end[:, None] - 1)]
        self._has_merges = merges > 0

    def __call__(self, queries: Tensor, cache: LayerCache, rule: AttentionRule) -> Tensor:
        count, heads, head_dim = queries.shape
        kv_heads = cache.entries.shape[1]
        group = heads // kv_heads
        if rule.window not in self._layouts:
            self._layouts[rule.window] = self._lay_out(count, rule.window, group)
        layout, results, weights = self._layouts[rule.window], [], []
        # A KV head's query heads attend as further queries, so that its keys are read once.
        folded = queries.view(count, kv_heads, group, head_dim).transpose(1, 2).contiguous()
        for batch in layout.batches:
            items = batch.mask.shape[0]
            q = select(folded, batch.queries).view(items, -1, kv_heads, head_dim).transpose(1, 2)
            entries = cache.read_plain(batch.slots, q.dtype).view(items, -1, kv_heads, 2, head_dim)
            keys, values = entries.permute(3, 0, 2, 1, 4).unbind()
            result, weight = _attend(q, keys, values, batch.mask, rule)
            results.append(result.transpose(1, 2).reshape(-1, group, kv_heads, head_dim))
            if self._has_merges:
                weights.append(weight.transpose(1, 2).reshape(-1, group, kv_heads))
        by_entry = torch.cat(results) if len(results) > 1 else results[0]
        out = select(by_entry, layout.wholes)
        if self._has_merges:
            shares = torch.cat(weights)[layout.parts].masked_fill_(self._is_padding, -torch.inf)
            merged = (by_entry[layout.parts] * shares.softmax(1)[..., None]).sum(1)
            out.index_copy_(0, self._merged, merged.to(out.dtype))
        return out.transpose(1, 2).reshape(count, heads, head_dim)

    def _lay_out(self, count: int, window: int | None, group: int) -> _Layout:
        batches, taken = [], 0
        wholes = torch.zeros(count, dtype=torch.long)
        parts = torch.zeros(int(self._parts.max()) + 1 if self._has_merges else 0, dtype=torch.long)
        for items in self._group_by_size():
            first, counts, *_, part = items.T[..., None]
            place = torch.arange(int(counts.max()))
            queries, real = first + torch.minimum(place, counts - 1), place < counts
            entries = torch.arange(taken, taken := taken + real.numel()).view(real.shape)
            is_whole, is_part = real & (part == WHOLE), real & (part != WHOLE)
            wholes[queries[is_whole]] = entries[is_whole]
            parts[(part + place)[is_part]] = entries[is_part]
            batches.append(self._prepare(items, queries, window, group))
        return _Layout(batches, selection_of(wholes), parts[self._parts])

    def _group_by_size(self) -> list[Tensor]:
        groups = defaultdict(list)
        for index, (_, count, _, start, end, _) in enumerate(self._items.tolist()):
            alone = index if count * (end - start) > MAX_BATCHED_PAIRS else None
            size = count.bit_length(), max(end - start, 64).bit_length()
            groups[alone, size].append(index)
        return [self._items[indices] for indices in groups.values()]

    def _prepare(self, items: Tensor, queries: Tensor, window: int | None, group: int) -> _Batch:
        work = self._work
        _, _, row, start, end, _ = items.T[..., None]
        positions = work.positions[queries]
        end = torch.minimum(end, positions.amax(1, keepdim=True) + 1)
        if window:
            start = torch.maximum(start, positions.amin(1, keepdim=True) + 1 - window)
        # Backwards, because slots are given out from the highest, and a run of them needs no copy.
        keys = start + torch.arange(max(int((end - start).max()), 1)).flip(0)
        distance = positions[:, :, None] - keys[:, None, :]
        hidden = (keys >= end)[:, None, :] | (distance < 0)
        if window:
            hidden |= distance >= window
        mask = hidden.float().mul_(MASKED).repeat_interleave(group, dim=1)[:, None]
        # Padding reads the row's first slot, which always holds real numbers.
        slots = work.slot_table[row, torch.where(keys < end, keys, 0)]
        return _Batch(mask, selection_of(queries.flatten()), selection_of(slots.flatten()))


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, rule: AttentionRule
) -> tuple[Tensor, Tensor]:
    """The result, and the logarithm of the softmax's sum."""
    if not rule.soft_cap:
        # The public attention function does not return the sum.
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            queries, keys, values, attn_mask=mask, scale=rule.scale
        )
    scores = queries.float() @ keys.float().mT * (rule.scale or queries.shape[-1] ** -0.5)
    scores = scores.div_(rule.soft_cap).tanh_().mul_(rule.soft_cap).add_(mask)
    return (scores.softmax(-1) @ values.float()).to(queries.dtype), scores.logsumexp(-1)
