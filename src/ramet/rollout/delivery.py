"""Takes a trainer's tensors to a pool's engines: by IPC to those beside it, else by broadcast."""

import threading
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any, Literal, get_args

import ray
import torch
from torch import Tensor

from ramet.api.errors import EngineError, InvalidInputError
from ramet.cluster.sites import site_of
from ramet.engine.weight_sources import NamedTensors
from ramet.rollout.buckets import Unpacker, check_bucket_bytes, pack
from ramet.rollout.ipc import share_bucket, withdraw
from ramet.rollout.replica import Replica, ask
from ramet.rollout.replies import Calls, collect, ignore
from ramet.rollout.sender import WeightSender

WeightTransport = Literal["auto", "ipc", "broadcast"]
_ABANDON_SECONDS = 30


@dataclass(frozen=True, slots=True)
class _Control:
    """What a `WeightSender` calls."""

    replica: Replica
    link_name: str
    step: Callable[..., Calls]

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> object:
        return collect(ask([self.replica], "join_link", self.link_name, init_info))[0]

    def start_weight_update(self) -> object:
        return self._call("begin_weight_update")

    def update_weights(self, update_info: dict[str, Any]) -> object:
        return self._call("receive_weights", update_info)

    def finish_weight_update(self, weight_version: str | None = None) -> object:
        return self._call("finish_weight_update", weight_version)

    def _call(self, method: str, *arguments: Any) -> object:
        return collect(self.step([self.replica], method, *arguments))[0]


@dataclass(frozen=True, slots=True)
class _Link:
    name: str
    purpose: tuple[Any, ...]
    sender: WeightSender


class Delivery:
    """Keeps its broadcast group from one update to the next. A copy starts without one."""

    def __init__(self, replicas: Sequence[Replica]) -> None:
        self._replicas = replicas
        self._step = partial(_ask_step, uuid.uuid4().hex)
        self._link: _Link | None = None
        self._sending = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Delivery, (self._replicas,)

    def send(
        self,
        weights: NamedTensors,
        version: str | None,
        transport: WeightTransport,
        bucket_bytes: int,
    ) -> list[str]:
        check_bucket_bytes(bucket_bytes)
        remaining = iter(weights)
        first = list(islice(remaining, 1))
        device = self._device_for(first[0][1] if first else None)
        near, far = self._split(transport, device)
        if not self._sending.acquire(blocking=False):
            raise EngineError("another call is updating the weights; wait for it to return")
        try:
            sender = self._connect(far, device, bucket_bytes) if far else None
            collect(self._step(self._replicas, "begin_weight_update"))
            pairs = chain(first, remaining)
            if near:
                self._share(pairs, near, sender, device, bucket_bytes)
            elif sender:
                sender.send(pairs)
            else:
                for _ in pairs:  # This rank has no engine, but others need its shards.
                    pass
            return collect(self._step(self._replicas, "finish_weight_update", version))
        except BaseException:
            self.close()
            _await_all(self._step(self._replicas, "abandon_weight_update"))
            raise
        finally:
            self._sending.release()

    def close(self) -> None:
        link, self._link = self._link, None
        if link:
            link.sender.close()

    def _device_for(self, tensor: object) -> torch.device:
        if all(replica.seats[0].device == "cpu" for replica in self._replicas):
            return torch.device("cpu")
        if isinstance(tensor, Tensor) and tensor.is_cuda:
            return tensor.device
        if torch.cuda.is_initialized():  # The trainer has offloaded its weights.
            return torch.device("cuda", torch.cuda.current_device())
        return torch.device("cpu")

    def _split(self, transport: str, device: torch.device) -> tuple[list[Replica], list[Replica]]:
        if transport not in get_args(WeightTransport):
            raise InvalidInputError(f"transport={transport!r}: must be auto, ipc or broadcast")
        site = site_of(device)
        near = [r for r in self._replicas if r.seats[0].site == site and transport != "broadcast"]
        far = [replica for replica in self._replicas if replica not in near]
        if far and transport == "ipc":
            raise InvalidInputError(
                f"transport='ipc', but the weights are on {site} "
                f"and {far[0].name} is on {far[0].seats[0].site}"
            )
        return near, far

    def _connect(self, far: list[Replica], device: torch.device, bucket_bytes: int) -> WeightSender:
        purpose = (far, device, bucket_bytes)
        joined = set(collect(ask(far, "link_name")))  # Another sender may have taken them since.
        if self._link is None or (self._link.purpose, {self._link.name}) != (purpose, joined):
            self.close()
            name, address = uuid.uuid4().hex, ray.util.get_node_ip_address()
            controls = [_Control(replica, name, self._step) for replica in far]
            sender = WeightSender(controls, address, device=device, bucket_bytes=bucket_bytes)
            self._link = _Link(name, purpose, sender)
        return self._link.sender

    def _share(
        self,
        weights: NamedTensors,
        near: list[Replica],
        sender: WeightSender | None,
        device: torch.device,
        bucket_bytes: int,
    ) -> None:
        """The weights can be read only once, so the other engines get theirs from the bucket."""
        (bucket, handle), unpacker = share_bucket(bucket_bytes, device), Unpacker()
        try:
            collect(self._step(near, "open_bucket", handle))
            withdraw(handle)
            for pieces in pack(weights, bucket):
                reads = self._step(near, "read_bucket", pieces)
                if sender:
                    sender.send(unpacker.unpack(pieces, bucket))
                collect(reads)
        finally:
            _await_all(self._step(near, "close_bucket"))


def _ask_step(sender: str, replicas: Sequence[Replica], method: str, *arguments: Any) -> Calls:
    return ask(replicas, "update_step", sender, method, *arguments)


def _await_all(calls: Calls) -> None:
    """For tidying up, where a dead engine must not hide the first error."""
    if pending := list(calls.values()):
        ray.wait(pending, num_returns=len(pending), timeout=_ABANDON_SECONDS)
    ignore(pending)
