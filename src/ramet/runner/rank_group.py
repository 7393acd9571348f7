"""One engine's collectives: NCCL on GPUs and Gloo on CPUs, apart from torch's global group."""

import socket
from datetime import timedelta
from ipaddress import ip_address
from typing import Any

import torch
from torch import Tensor, distributed

from ramet.models.sharding import Shard

TIMEOUT = timedelta(minutes=30)  # Ranks that load a large model can be far apart.


def serve_store(host: str, port: int, timeout: timedelta) -> distributed.TCPStore:
    """It listens on `host` only: left to itself, a store listens everywhere. Port 0 is any."""
    listener = socket.create_server((host, port))
    return distributed.TCPStore(
        host,
        listener.getsockname()[1],
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def gloo_group(
    store: distributed.TCPStore, name: str, rank: int, ranks: int, timeout: timedelta
) -> Any:
    """Ranks that meet on the loopback address stay there. Gloo would take the host name's."""
    gloo: Any = distributed.ProcessGroupGloo
    named, address = distributed.PrefixStore(name, store), socket.gethostbyname(store.host)
    if not ip_address(address).is_loopback:
        return gloo(named, rank, ranks, timeout)
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname=address)], timeout
    return gloo(named, rank, ranks, options)


def nccl_group(
    store: distributed.Store, rank: int, ranks: int, device: torch.device, timeout: timedelta
) -> Any:
    """It connects on first use."""
    nccl: Any = distributed.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = timeout
    if nccl.__name__ != "ProcessGroupNCCL2":  # The older class takes its first tensor's card.
        return nccl(store, rank, ranks, options)
    options.lazy_init = True
    return nccl(store, rank, ranks, options, device)  # Or it would take the card of its rank.


class RankGroup:
    def __init__(
        self, store: distributed.TCPStore, rank: int, ranks: int, device: torch.device
    ) -> None:
        # Gloo notices a dead peer at once, so start-up goes through it on GPUs too.
        self._host = gloo_group(store, "host", rank, ranks, TIMEOUT)
        self._devices: Any = self._host
        if device.type == "cuda":
            named = distributed.PrefixStore("devices", store)
            self._devices = nccl_group(named, rank, ranks, device, TIMEOUT)
        self._store = store
        self.shard = Shard(rank, ranks, self._sum)

    @staticmethod
    def join(host: str, port: int, rank: int, ranks: int, device: torch.device) -> "RankGroup":
        return RankGroup(distributed.TCPStore(host, port, timeout=TIMEOUT), rank, ranks, device)

    def least(self, value: int) -> int:
        tensor = torch.tensor([value])
        self._host.allreduce(tensor, distributed.ReduceOp.MIN).wait()
        return int(tensor)

    def broadcast(self, tensor: Tensor) -> Tensor:
        """From the first rank, in place. As bytes, since Gloo has no FP8."""
        self._devices.broadcast(tensor.view(-1).view(torch.uint8), 0).wait()
        return tensor

    def close(self) -> None:
        """Also ends any collective that a device is stuck in."""
        if self._devices is not self._host:
            self._devices.abort()

    def _sum(self, tensor: Tensor) -> None:
        self._devices.allreduce(tensor).wait()
