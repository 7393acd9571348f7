"""Memory for weights and the KV cache, at addresses that never change."""

import math
import weakref
from typing import Any

import torch
from torch import Tensor

from ramet.api.errors import ModelError

ALIGNMENT = 512


class Region:
    """Hands out tensors from one block. Without a size it only counts what they would take."""

    def __init__(self, device: torch.device, size: int | None = None) -> None:
        self.used = 0
        self._range: _VirtualRange | None = None
        if size is None:
            self._bytes = torch.empty(2**60, dtype=torch.uint8, device="meta")
        elif device.type == "cuda":
            self._range = _VirtualRange(device, size)
            self._bytes = torch.as_tensor(self._range, device=device)
        else:
            self._bytes = torch.empty(size, dtype=torch.uint8)  # Pages come as they are written.

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        start, size = self.used, math.prod(shape) * dtype.itemsize
        self.used += size + -size % ALIGNMENT
        return self._bytes[start : start + size].view(dtype).view(shape)

    def close(self) -> None:
        """Give GPU memory back now, whoever still refers to its tensors."""
        if self._range:
            self._range.release()


class _VirtualRange:
    """A reserved range of GPU addresses with memory mapped into it, outside PyTorch's allocator."""

    def __init__(self, device: torch.device, size: int) -> None:
        from cuda.bindings import driver

        torch.cuda.synchronize(device)  # Makes sure that the driver has a context.
        kind = driver.CUmemAllocationProp()
        kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        kind.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        kind.location.id = device.index
        access = driver.CUmemAccessDesc()
        access.location.type, access.location.id = kind.location.type, device.index
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        recommended = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
        size += -size % _checked(driver.cuMemGetAllocationGranularity(kind, recommended))

        memory = _checked(driver.cuMemCreate(size, kind, 0))
        address = int(_checked(driver.cuMemAddressReserve(size, 0, 0, 0)))
        _checked(driver.cuMemMap(address, size, 0, memory, 0))
        _checked(driver.cuMemRelease(memory))  # The mapping alone keeps it from here on.
        self.release = weakref.finalize(self, _unmap, device, address, size)
        self.release.atexit = False
        _checked(driver.cuMemSetAccess(address, size, [access], 1))
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 3,
        }


def _unmap(device: torch.device, address: int, size: int) -> None:
    from cuda.bindings import driver

    torch.cuda.synchronize(device)
    _checked(driver.cuMemUnmap(address, size))
    _checked(driver.cuMemAddressFree(address, size))


def _checked(returned: tuple[Any, ...]) -> Any:
    status, *values = returned
    if status:
        raise ModelError(f"the GPU refused to map memory for the model: {status.name}")
    return values[0] if values else None
