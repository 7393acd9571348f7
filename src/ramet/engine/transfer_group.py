"""A trainer and its engines as one process group, apart from torch's global one.

No collective starts before all ranks have agreed on it through the trainer's store, since a
collective that one rank leaves out can only time out. The store's keys:

    card/RANK     that rank's GPU, or nothing
    round         the number of the round under way, from 1
    N/manifest    what round N sends
    N/RANK        nothing if that engine is ready, and otherwise why it refuses
    N/verdict     nothing if round N goes ahead, and otherwise why not; round 0 is the joining
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from ramet.api.errors import EngineError, RametError
from ramet.runner.rank_group import gloo_group, nccl_group

_POLL_SECONDS = 0.0005


@contextmanager
def reporting_faults(peer: str) -> Iterator[None]:
    try:
        yield
    except RametError:
        raise
    except (RuntimeError, OSError) as error:
        cause = str(error).partition("\n")[0]
        raise EngineError(f"{peer} has gone or does not answer: {cause}") from None


class TransferGroup:
    """NCCL where every rank has a GPU of its own, and otherwise Gloo through host memory."""

    def __init__(
        self,
        store: distributed.TCPStore,
        rank: int,
        ranks: int,
        device: torch.device,
        timeout: float,
    ) -> None:
        self.store, self.rank, self.ranks = store, rank, ranks
        self.device = device  # Where tensors must be in order to be broadcast.
        self.backend = "gloo"
        self._timeout = timeout
        self._group: Any = None
        on_gpu = device.type == "cuda"
        self._set_card(str(torch.cuda.get_device_properties(device).uuid) if on_gpu else "")

    @property
    def card_keys(self) -> list[str]:
        return [f"card/{rank}" for rank in range(self.ranks)]

    def connect(self) -> None:
        """Once every rank has named its card."""
        cards = {self.read(key) for key in self.card_keys}
        limit = timedelta(seconds=self._timeout)
        if "" in cards or len(cards) < self.ranks:
            self.device = torch.device("cpu")
            self._group = gloo_group(self.store, "group", self.rank, self.ranks, limit)
            return
        store = distributed.PrefixStore("group", self.store)
        # Its watchdog ends the process, so our timeout must come first.
        self._group = nccl_group(store, self.rank, self.ranks, self.device, 2 * limit)
        self.backend = "nccl"
        self.broadcast(torch.zeros(1, device=self.device))  # NCCL connects on first use.

    def read(self, key: str) -> str:
        return self.store.get(key).decode()

    def wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + self._timeout
        while not condition():
            if time.monotonic() > deadline:
                raise TimeoutError(f"nothing happened for {self._timeout:g} s")
            time.sleep(_POLL_SECONDS)

    def broadcast(self, tensor: Tensor) -> Tensor:
        """From the trainer, in place. Returns once it is complete."""
        # As bytes, which every backend can send.
        work = self._group.broadcast(tensor.view(-1).view(torch.uint8), 0)
        if self.backend == "nccl":
            # NCCL may never notice a dead trainer, but a look at that trainer's store does.
            self.wait_until(lambda: work.is_completed() or not self.store.check(["card/0"]))
        work.wait()
        return tensor

    def close(self) -> None:
        group, self._group = self._group, None
        if group is not None and self.backend == "nccl":
            group.abort()

    def _set_card(self, card: str) -> None:
        if self.store.add(f"claims/{self.rank}", 1) > 1:
            raise EngineError(f"rank {self.rank} is taken; give each engine its own rank_offset")
        self.store.set(f"card/{self.rank}", card)
