"""Tensor parallelism: the first rank's runner, which has every other rank do as it does.

All ranks run the same plans and, with the same sums and the same noise, draw the same tokens.
"""

import os
import pickle
import secrets
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import connection
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, distributed

from ramet.api.errors import EngineError, InvalidInputError, RametError
from ramet.api.lifecycle import MemoryTag
from ramet.api.options import EngineOptions
from ramet.models.sharding import Shard
from ramet.models.spec import read_spec
from ramet.runner.core import Launched, Runner
from ramet.runner.device import choose_device
from ramet.runner.rank_group import TIMEOUT, RankGroup, serve_store
from ramet.runner.rank_worker import RankTicket
from ramet.runner.readout import PendingResult
from ramet.scheduler.plan import Plan, TokenMasks

WATCH_SECONDS = 0.2


class RankLauncher(Protocol):
    """Starts an engine's ranks after the first."""

    host: str  # This process's address, as they reach it.

    def device_of(self, rank: int, first: torch.device) -> str: ...

    def start(self, ticket: RankTicket) -> None:
        """Have another process call `rank_worker.run_rank(ticket)`."""

    def all_alive(self) -> bool: ...

    def stop(self) -> None: ...


class LocalRanks:
    """Child processes, on the GPUs that follow the first rank's."""

    host = "127.0.0.1"

    def __init__(self) -> None:
        self._children: list[subprocess.Popen[bytes]] = []

    def device_of(self, rank: int, first: torch.device) -> str:
        if first.type == "cpu":
            return "cpu"
        if first.index + rank >= (cards := torch.cuda.device_count()):
            raise InvalidInputError(
                f"rank {rank} needs GPU {first.index + rank}, but PyTorch sees {cards}"
            )
        return f"cuda:{first.index + rank}"

    def start(self, ticket: RankTicket) -> None:
        command = [sys.executable, "-P", "-m", "ramet.runner.rank_worker"]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        # In a session of its own, a Ctrl-C at the terminal does not reach it.
        child = subprocess.Popen(
            command, stdin=subprocess.PIPE, env=environment, start_new_session=True
        )
        self._children.append(child)
        assert child.stdin
        with child.stdin:
            pickle.dump(ticket, child.stdin)

    def all_alive(self) -> bool:
        return all(child.poll() is None for child in self._children)

    def stop(self) -> None:
        for child in self._children:
            child.kill()
            child.wait()


class ParallelRunner(Runner):
    def __init__(self, options: EngineOptions, folder: Path, launcher: RankLauncher) -> None:
        ranks, device = options.tensor_parallel_size, choose_device(options.device)
        Shard(0, ranks).of(read_spec(folder, options))
        devices = [launcher.device_of(rank, device) for rank in range(1, ranks)]
        if options.seed is None:
            options = options.replace(seed=secrets.randbits(63))
        self._launcher = launcher
        self._links: list[Connection[Any, Any]] = []
        self._failure: str | None = None
        self._closing = threading.Event()
        # A Ctrl-C must not leave the ranks in different collectives, so they run in a thread.
        self._thread = ThreadPoolExecutor(1, "ramet-ranks")
        try:
            store = self._gather_ranks(options, folder, devices)
            self._group = RankGroup(store, 0, ranks, device)
            threading.Thread(target=self._watch, name="ramet-watch", daemon=True).start()
            self._together(
                lambda: Runner.__init__(self, options, folder, self._group.shard, self._group.least)
            )
            self._together(self._await_replies)
        except BaseException:
            self._stop_ranks()
            raise

    def forward(self, plan: Plan) -> Launched:
        return self._together(lambda: Runner.forward(self, plan), ("forward", plan))

    def sample(
        self, plan: Plan, launched: Launched, masks: TokenMasks | None = None
    ) -> PendingResult:
        return self._together(lambda: Runner.sample(self, plan, launched, masks), ("sample", masks))

    def check_ranks(self) -> None:
        if self._failure:
            raise EngineError(self._failure)

    def drain(self) -> None:
        self._thread.submit(self._queue.drain).result()

    def write_weight(self, name: str, tensor: Tensor) -> None:
        self.check_weight(name, tensor)
        whole = tensor.detach().to(self.device).contiguous()
        self._queue.drain_device()  # The ranks' thread has a stream of its own.

        def write() -> None:
            Runner.write_weight(self, name, self._group.broadcast(whole))
            self._queue.drain_device()

        self._together(write, ("write_weight", name, whole.shape, whole.dtype))

    def begin_update(self) -> None:
        self._on_all("begin_update")

    def await_writes(self) -> None:
        self._on_all("await_writes")

    def finish_update(self) -> None:
        super().finish_update()  # What it refuses, the others need not hear of.
        self._on_all("finish_update")

    def sleep(self, tags: list[MemoryTag], keep_weights: bool) -> None:
        self._on_all("sleep", tags, keep_weights)

    def wake_up(self, tag: MemoryTag) -> None:
        self._on_all("wake_up", tag)

    def close(self) -> None:
        self._stop_ranks()
        self._group.close()
        self._thread.shutdown()
        super().close()

    def _gather_ranks(
        self, options: EngineOptions, folder: Path, devices: list[str]
    ) -> distributed.TCPStore:
        host, key = self._launcher.host, secrets.token_bytes(32)
        store = serve_store(host, 0, TIMEOUT)
        with socket.create_server((host, 0)) as listener:
            listener.settimeout(WATCH_SECONDS)
            for rank, device in enumerate(devices, start=1):
                self._launcher.start(RankTicket(rank, device, listener.getsockname()[:2], key))
            while len(self._links) < len(devices):
                if not self._launcher.all_alive():
                    raise EngineError("a tensor-parallel rank ended while it was starting")
                with suppress(TimeoutError):
                    accepted = listener.accept()[0]
                    accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    link: Connection[Any, Any] = Connection(accepted.detach())
                    connection.deliver_challenge(link, key)
                    connection.answer_challenge(link, key)
                    self._links.append(link)
        self._together(
            self._await_replies, (options.replace(speculative_config=None), folder, store.port)
        )
        return store

    def _on_all(self, method: str, *arguments: Any) -> None:
        def run() -> None:
            try:
                getattr(Runner, method)(self, *arguments)
            finally:
                self._await_replies()

        self._together(run, (method, *arguments))

    def _together[Result](
        self, own_part: Callable[[], Result], command: tuple[Any, ...] | None = None
    ) -> Result:
        def run() -> Result:
            self.check_ranks()
            try:
                for link in self._links if command else ():
                    link.send(command)
                return own_part()
            except RametError:
                raise
            except (RuntimeError, OSError, EOFError) as error:
                self._failure = (
                    f"a tensor-parallel rank failed or died: {self._last_words() or error}"
                )
                raise EngineError(self._failure) from error

        return self._thread.submit(run).result()

    def _await_replies(self) -> None:
        for link in self._links:
            if failure := link.recv():
                raise RuntimeError(failure)

    def _last_words(self) -> str | None:
        for link in self._links:
            with suppress(OSError, EOFError):
                if link.poll(WATCH_SECONDS) and (words := link.recv()):
                    return str(words)
        return None

    def _watch(self) -> None:
        """NCCL would wait for a dead rank for ever."""
        while not self._closing.wait(WATCH_SECONDS):
            if not self._launcher.all_alive() and not self._closing.is_set():
                self._failure = self._failure or "a tensor-parallel rank failed or died"
                self._group.close()
                return

    def _stop_ranks(self) -> None:
        self._closing.set()
        for link in self._links:
            link.close()
        self._launcher.stop()
