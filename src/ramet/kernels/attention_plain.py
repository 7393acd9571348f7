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
    """Items of about one size, padded to the largest."""

    mask: Tensor  # [items, 1, queries * group, keys]
    whole: bool
    queries: Selection  # [items * queries]
    slots: Selection  # [items * keys]
    real: Selection  # [queries without padding]: indices into `queries`.
    targets: Selection  # [queries without padding]: rows of the output, or parts.


class PlainAttention:
    """One step's attention. The indices and masks that it builds serve every layer."""

    def __init__(self, work: AttentionWork) -> None:
        self._work = work
        _, items, merges = work.work_list.sizes.tolist()
        self._items = work.work_list.items[:items].long()
        self._batches: dict[int | None, list[_Batch]] = {}
        self._merged, first, end = work.work_list.merges[:merges].long().T
        counts = end - first
        place = torch.arange(int(counts.max()) if merges else 0)
        self._is_padding = (place >= counts[:, None])[..., None]
        self._parts = work.work_list.parts[torch.minimum(first[:, None] + place, end[:, None] - 1)]

    def __call__(self, queries: Tensor, cache: LayerCache, rule: AttentionRule) -> Tensor:
        _, heads, head_dim = queries.shape
        kv_heads, work = cache.entries.shape[1], self._work
        group, window = heads // kv_heads, rule.window
        if window not in self._batches:
            self._batches[window] = [
                self._prepare(items, window, group) for items in self._group_by_size()
            ]
        out = torch.empty_like(queries)
        for batch in self._batches[window]:
            items = len(batch.mask)
            # A KV head's query heads attend as further queries, so that its keys are read once.
            q = select(queries, batch.queries).view(items, -1, kv_heads, group, head_dim)
            entries = cache.read_plain(batch.slots, q.dtype).view(items, -1, kv_heads, 2, head_dim)
            keys, values = entries.permute(3, 0, 2, 1, 4)
            q = q.transpose(1, 2).flatten(2, 3)
            result, weights = _attend(q, keys, values, batch.mask, rule)
            result = select(_by_query(result, group), batch.real)
            if batch.whole and len(result) == len(queries) and isinstance(batch.targets, slice):
                return result
            if batch.whole:
                out[batch.targets] = result
            else:
                work.part_values[batch.targets] = result
                work.part_weights[batch.targets] = _by_query(weights, group)[batch.real]
        if len(self._merged):
            shares = work.part_weights[self._parts].masked_fill_(self._is_padding, -torch.inf)
            merged = (work.part_values[self._parts] * shares.softmax(1)[..., None]).sum(1)
            out.index_copy_(0, self._merged, merged.to(out.dtype))
        return out

    def _group_by_size(self) -> list[Tensor]:
        groups = defaultdict(list)
        for index, (_, count, _, start, end, part) in enumerate(self._items.tolist()):
            alone = index if count * (end - start) > MAX_BATCHED_PAIRS else None
            size = count.bit_length(), max(end - start, 64).bit_length()
            groups[part == WHOLE, alone, size].append(index)
        return [self._items[indices] for indices in groups.values()]

    def _prepare(self, items: Tensor, window: int | None, group: int) -> _Batch:
        work = self._work
        first, count, row, start, end, part = items.T[..., None]
        place = torch.arange(int(count.max()))
        queries = first + torch.minimum(place, count - 1)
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
        real = (place < count).flatten().nonzero()[:, 0]
        whole = bool(part[0] == WHOLE)
        targets = queries if whole else part + place
        chosen = queries.flatten(), slots.flatten(), real, targets.flatten()[real]
        return _Batch(mask, whole, *map(selection_of, chosen))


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


def _by_query(folded: Tensor, group: int) -> Tensor:
    """[items, kv_heads, queries * group, ...] to [items * queries, heads, ...]."""
    items, kv_heads, _, *rest = folded.shape
    unfolded = folded.view(items, kv_heads, -1, group, *rest).transpose(1, 2)
    return unfolded.reshape(-1, kv_heads * group, *rest)
