"""Memory at addresses that never change, which can be given back for a while."""

import math
import mmap
import weakref
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ramet.api.errors import ModelError

ALIGNMENT = 512


class Region:
    """Hands out tensors from one block. Without a size it only counts what they would take."""

    def __init__(self, device: torch.device, size: int | None = None) -> None:
        self.used = 0
        self._memory: _GpuRange | _HostRange | None = None
        if size is None:
            self.bytes = torch.empty(2**60, dtype=torch.uint8, device="meta")
        elif device.type == "cuda":
            self._memory = _GpuRange(device, size)
            self.bytes = torch.as_tensor(self._memory, device=device)[:size]
        else:
            self._memory = _HostRange(size)
            self.bytes = torch.frombuffer(self._memory.pages, dtype=torch.uint8)

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        start, size = self.used, math.prod(shape) * dtype.itemsize
        self.used += size + -size % ALIGNMENT
        return self.bytes[start : start + size].view(dtype).view(shape)

    def use_huge_pages(self) -> None:
        """For host memory that will all be written, and is then read faster."""
        if isinstance(self._memory, _HostRange):
            with suppress(OSError):  # The kernel may have none.
                self._memory.pages.madvise(mmap.MADV_HUGEPAGE)

    def release(self, tensor: Tensor) -> None:
        """Give back the host pages of one of its tensors, until that is written again."""
        assert isinstance(self._memory, _HostRange)
        start = tensor.data_ptr() - self.bytes.data_ptr()
        skipped = -start % mmap.PAGESIZE  # The first and last pages may hold its neighbours.
        if (pages := (tensor.nbytes - skipped) // mmap.PAGESIZE) > 0:
            span = start + skipped, pages * mmap.PAGESIZE
            with suppress(OSError):  # Or the kernel would fill them again, to make huge ones.
                self._memory.pages.madvise(mmap.MADV_NOHUGEPAGE, *span)
            self._memory.pages.madvise(mmap.MADV_DONTNEED, *span)

    def unmap(self) -> None:
        """Give the memory back. Its contents are lost, and its tensors must not be touched."""
        if self._memory:
            self._memory.unmap()

    def map(self) -> None:
        if isinstance(self._memory, _GpuRange):
            self._memory.map()


class Scratch:
    """A region for each tensor, for what is large and holds nothing between requests."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.regions: list[Region] = []

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        self.regions.append(Region(self._device, math.prod(shape) * dtype.itemsize))
        return self.regions[-1].allocate(shape, dtype)


class _HostRange:
    """Pages come as they are written."""

    def __init__(self, size: int) -> None:
        try:
            self.pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        except (OSError, OverflowError) as error:
            raise ModelError(
                f"cannot reserve {size / 2**30:.1f} GiB of memory; lower kv_cache_tokens or "
                f"max_num_seqs ({error})"
            ) from error

    def unmap(self) -> None:
        self.pages.madvise(mmap.MADV_DONTNEED)


class _GpuRange:
    """A reserved range of GPU addresses with memory mapped into it, outside PyTorch's allocator."""

    def __init__(self, device: torch.device, size: int) -> None:
        from cuda.bindings import driver

        torch.cuda.synchronize(device)  # Makes sure that the driver has a context.
        kind = self._kind = driver.CUmemAllocationProp()
        kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        kind.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        kind.location.id = device.index
        recommended = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
        size += -size % _checked(driver.cuMemGetAllocationGranularity(kind, recommended))
        address = int(_checked(driver.cuMemAddressReserve(size, 0, 0, 0)))
        self._device, self._span = device, (address, size)
        self._mapping: weakref.finalize[Any, Any] | None = None
        weakref.finalize(self, driver.cuMemAddressFree, address, size).atexit = False
        self.map()
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 3,
        }

    def map(self) -> None:
        from cuda.bindings import driver

        if self._mapping and self._mapping.alive:
            return
        address, size = self._span
        memory = _checked(driver.cuMemCreate(size, self._kind, 0))
        try:
            _checked(driver.cuMemMap(address, size, 0, memory, 0))
        finally:
            _checked(driver.cuMemRelease(memory))  # The mapping alone keeps it from here on.
        # Finalizers run newest first, so the range is unmapped before it is freed.
        self._mapping = weakref.finalize(self, _unmap, self._device, address, size)
        self._mapping.atexit = False
        access = driver.CUmemAccessDesc()
        access.location.type, access.location.id = self._kind.location.type, self._device.index
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        _checked(driver.cuMemSetAccess(address, size, [access], 1))

    def unmap(self) -> None:
        if self._mapping:
            self._mapping()


def _unmap(device: torch.device, address: int, size: int) -> None:
    from cuda.bindings import driver

    torch.cuda.synchronize(device)
    _checked(driver.cuMemUnmap(address, size))


def _checked(returned: tuple[Any, ...]) -> Any:
    status, *values = returned
    if status:
        raise ModelError(f"the GPU refused to map memory for the engine: {status.name}")
    return values[0] if values else None
