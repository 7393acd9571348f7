"""An engine's end of a trainer's broadcasts. `ramet.rollout.sender` is the other."""

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
from torch import Tensor, distributed

from ramet.api.errors import EngineError, InvalidInputError, RametError
from ramet.api.transfer import LinkInfo, Manifest
from ramet.engine.transfer_group import TransferGroup, reporting_faults

CONNECT_SECONDS = 10.0  # The sender listens before it invites anyone.
Check = Callable[[str, Tensor], None]


class TrainerLink:
    def __init__(self, info: LinkInfo, device: torch.device) -> None:
        """Blocks until every rank has joined."""
        self._trainer = f"the trainer at {info.master_address}:{info.master_port}"
        self._broken = False
        with reporting_faults(self._trainer):
            patience = timedelta(seconds=min(CONNECT_SECONDS, info.timeout))
            store = distributed.TCPStore(info.master_address, info.master_port, timeout=patience)
            if not store.check(["card/0"]):
                raise InvalidInputError(f"{self._trainer} is not a ramet.rollout WeightSender")
            if (expected := int(store.get("world_size"))) != info.world_size:
                raise InvalidInputError(f"{self._trainer} has world_size={expected}")
            store.set_timeout(timedelta(seconds=info.timeout))
            group = TransferGroup(store, info.rank_offset, info.world_size, device, info.timeout)
            self._group = group
            self._await_verdict(0)
            group.connect()
        self.backend = group.backend

    def receive(
        self, manifest: Manifest, check: Check
    ) -> Generator[tuple[str, Tensor], None, None]:
        """One round, a tensor at a time. If `check` refuses any, the trainer sends none."""
        entries = [
            (name, getattr(torch, dtype), shape)
            for name, dtype, shape in zip(
                manifest.names, manifest.dtype_names, manifest.shapes, strict=True
            )
        ]
        group = self._group
        with self._using_group():
            number = group.store.add("round", 0)
            if group.store.check([f"{number}/verdict"]):
                raise EngineError(
                    f"{self._trainer} is not waiting to send anything; "
                    "an engine listens only to the trainer that connected last"
                )
            try:
                if group.read(f"{number}/manifest") != manifest.model_dump_json():
                    raise InvalidInputError(f"{self._trainer} is sending other tensors than these")
                for name, dtype, shape in entries:
                    check(name, torch.empty((), dtype=dtype).expand(shape))
            except RametError as refusal:
                group.store.set(f"{number}/{group.rank}", str(refusal))
                raise
            group.store.set(f"{number}/{group.rank}", "")
            self._await_verdict(number)

        def fetch(dtype: torch.dtype, shape: list[int]) -> Tensor:
            tensor = torch.empty(shape, dtype=dtype, device=group.device)
            with self._using_group():
                return group.broadcast(tensor)

        remaining = iter(entries)
        try:
            for name, dtype, shape in remaining:
                yield name, fetch(dtype, shape)
        except GeneratorExit:  # A write failed, and the other ranks still count on this one.
            for _, dtype, shape in remaining:
                fetch(dtype, shape)

    def close(self) -> None:
        self._broken = True
        self._group.close()

    def _await_verdict(self, number: int) -> None:
        group, key = self._group, f"{number}/verdict"
        group.wait_until(lambda: group.store.check([key]))
        if reason := group.read(key):
            raise EngineError(f"{self._trainer} gave up: {reason}")

    @contextmanager
    def _using_group(self) -> Iterator[None]:
        if self._broken:
            raise EngineError(f"the link to {self._trainer} was lost; it must connect again")
        with reporting_faults(self._trainer):
            try:
                yield
            except RametError:
                raise
            except BaseException:
                self.close()
                raise
