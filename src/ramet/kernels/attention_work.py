"""A work list on the device, with all else that attention needs for one step."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, slots=True)
class AttentionRule:
    """How one layer turns a query and a key into a score."""

    window: int | None = None
    scale: float | None = None  # Default: one over the root of the head's size.
    soft_cap: float | None = None  # A scaled score s becomes soft_cap * tanh(s / soft_cap).


@dataclass(frozen=True, slots=True)
class DeviceWorkList:
    """`WorkList`'s arrays, in int32 buffers of their greatest size."""

    sizes: Tensor  # [SIZE_FIELDS]
    items: Tensor  # [max items, ITEM_FIELDS]
    parts: Tensor  # [max parts]
    merges: Tensor  # [max queries, MERGE_FIELDS]


@dataclass(frozen=True, slots=True)
class AttentionWork:
    work_list: DeviceWorkList
    positions: Tensor  # [queries] int32
    slot_table: Tensor  # [rows, max_model_len] int32
    part_values: Tensor  # [max parts, heads, head_dim] scratch, of the queries' dtype
    part_weights: Tensor  # [max parts, heads] float32 scratch: the logarithm of each softmax's sum.
