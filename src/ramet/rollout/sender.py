"""A trainer's end of weight broadcasts. `ramet.engine.trainer_link` is the other."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from ramet.api.errors import EngineError, InvalidInputError
from ramet.api.transfer import DEFAULT_TIMEOUT_SECONDS, LinkInfo, Manifest
from ramet.engine.transfer_group import TransferGroup, reporting_faults
from ramet.engine.weight_sources import NamedTensors, named_pairs
from ramet.rollout.buckets import DEFAULT_BUCKET_BYTES, check_whole
from ramet.runner.rank_group import serve_store

Bucket = list[tuple[str, Tensor]]


class EngineControl(Protocol):
    """vLLM's four calls, to one engine. Each blocks until the engine has answered."""

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> object: ...

    def start_weight_update(self) -> object: ...

    def update_weights(self, update_info: dict[str, Any]) -> object: ...

    def finish_weight_update(self, weight_version: str | None = None) -> object: ...


class WeightSender:
    """For one of a trainer's processes. It leaves torch's global process group alone."""

    def __init__(
        self,
        engines: Sequence[EngineControl],
        address: str = "127.0.0.1",
        port: int = 0,
        *,
        device: torch.device | str | None = None,
        bucket_bytes: int = DEFAULT_BUCKET_BYTES,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
    ) -> None:
        """Listens on `address`, where the engines must reach it, and blocks until they have joined.

        `device` is the trainer's; by default the current GPU, if there is one.
        """
        if not engines:
            raise InvalidInputError("a WeightSender needs at least one engine")
        device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        self._engines, self._bucket_bytes = list(engines), bucket_bytes
        ranks, store = len(engines) + 1, serve_store(address, port, timedelta(seconds=timeout))
        port = store.port
        store.set("world_size", str(ranks))
        group = TransferGroup(store, 0, ranks, device, timeout)
        self._group: TransferGroup | None = group
        # One each, since an engine in this process knows an update's caller by its thread.
        self._threads = [ThreadPoolExecutor(1, "ramet-sender") for _ in engines]
        info = partial(
            LinkInfo, master_address=address, master_port=port, world_size=ranks, timeout=timeout
        )
        try:
            calls = [
                self._threads[rank - 1].submit(
                    engine.init_weight_transfer_engine, info(rank_offset=rank).model_dump()
                )
                for rank, engine in enumerate(engines, start=1)
            ]
            self._round(0, calls, group.card_keys, lambda: "", group.connect)
        except BaseException:
            self.close()
            raise
        self.backend = group.backend

    def update_weights(
        self, weights: NamedTensors | Mapping[str, Tensor], version: str | None = None
    ) -> list[object]:
        """One whole update of every engine. Returns what each answered to its finish."""
        pairs = named_pairs(weights)
        with self._ending_on_failure():
            _results(self._ask_all(lambda engine: engine.start_weight_update()))
        self.send(pairs)
        return _results(self._ask_all(lambda engine: engine.finish_weight_update(version)))

    def send(self, weights: NamedTensors | Mapping[str, Tensor]) -> None:
        """Part of an update that has been started. It holds one bucket of copies at a time."""
        with self._ending_on_failure():
            for bucket in self._buckets(named_pairs(weights)):
                self._send_bucket(bucket)
                bucket.clear()

    def close(self) -> None:
        group, self._group = self._group, None
        if group is not None:
            group.close()
            del group.store  # Ends the wait of any engine that is still in a round.
        for thread in self._threads:
            thread.shutdown(wait=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextmanager
    def _ending_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            with suppress(Exception):  # Or the engines would wait for the rest of the update.
                self._send_bucket([], veto=f"its update failed with {type(error).__name__}")
            raise

    def _open_group(self) -> TransferGroup:
        if self._group is None:
            raise EngineError("the sender is closed, or has lost an engine; make a new one")
        return self._group

    def _ask_all(self, call: Callable[[EngineControl], object]) -> list[Future[object]]:
        self._open_group()
        pairs = zip(self._threads, self._engines, strict=True)
        return [thread.submit(call, engine) for thread, engine in pairs]

    def _buckets(self, pairs: NamedTensors) -> Iterator[Bucket]:
        """Of copies, since a generator may gather each tensor into the same buffer."""
        bucket: Bucket = []
        device, size = self._open_group().device, 0
        for name, tensor in pairs:
            check_whole(name, tensor)
            if bucket and size + tensor.nbytes > self._bucket_bytes:
                yield bucket
                bucket, size = [], 0
            copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
            bucket.append((name, copy.copy_(tensor.detach())))
            size += tensor.nbytes
            del copy
        if bucket:
            yield bucket

    def _send_bucket(self, bucket: Bucket, veto: str = "") -> None:
        dtypes: list[Any] = [str(tensor.dtype).removeprefix("torch.") for _, tensor in bucket]
        manifest = Manifest(
            names=[name for name, _ in bucket],
            dtype_names=dtypes,
            shapes=[list(tensor.shape) for _, tensor in bucket],
        )
        group = self._open_group()
        number = group.store.add("round", 0) + 1
        group.store.set(f"{number}/manifest", manifest.model_dump_json())
        group.store.add("round", 1)
        calls = self._ask_all(lambda engine: engine.update_weights(manifest.model_dump()))
        answers = [f"{number}/{rank}" for rank in range(1, group.ranks)]

        def broadcast() -> None:
            for _, tensor in bucket:
                group.broadcast(tensor)

        def refusal() -> str:
            return veto or max(map(group.read, answers))

        self._round(number, calls, answers, refusal, broadcast)

    def _round(
        self,
        number: int,
        calls: list[Future[object]],
        answers: list[str],
        refusal: Callable[[], str],
        collectives: Callable[[], None],
    ) -> None:
        """Runs `collectives` only if every engine has been reached and is ready for them."""
        group = self._open_group()
        try:
            with reporting_faults("an engine"):
                group.wait_until(
                    lambda: group.store.check(answers) or any(call.done() for call in calls)
                )
                verdict = refusal() if group.store.check(answers) else "another engine failed"
                failed_first = [call for call in calls if call.done()]
                group.store.set(f"{number}/verdict", verdict)
                if not verdict:
                    collectives()
        except BaseException:
            self.close()
            raise
        _results(failed_first + calls)
        if verdict:
            raise EngineError(f"an engine answered without taking part: {verdict}")


def _results(calls: list[Future[object]]) -> list[object]:
    """Raises the first failure, but only once no call is under way."""
    wait(calls)
    return [call.result() for call in calls]
