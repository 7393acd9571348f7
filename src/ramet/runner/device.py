"""Chooses the device and the precision, and moves arrays between it and the host."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, cast

import torch
from numpy.typing import NDArray
from torch import Tensor

from ramet.api.errors import InvalidInputError, ModelError
from ramet.api.options import EngineOptions
from ramet.kernels.quantization import FP8
from ramet.models.places import Precision
from ramet.models.spec import ModelSpec

Mark = torch.cuda.Event | float

DTYPES = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "half": torch.float16,
    "float32": torch.float32,
    "float": torch.float32,
}


def choose_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    cards = torch.cuda.device_count() if torch.cuda.is_available() else 0
    _, _, given = name.partition(":")
    if int(given or 0) >= cards:
        raise InvalidInputError(f"device={name!r}, but PyTorch sees {cards} GPUs")
    return torch.device("cuda", int(given) if given else torch.cuda.current_device())


def choose_precision(options: EngineOptions, spec: ModelSpec, device: torch.device) -> Precision:
    dtype, on_gpu = (
        choose_dtype(options.dtype, spec.checkpoint_dtype, device),
        device.type == "cuda",
    )
    published = spec.quantization  # What it leaves in 16 bits stays so.
    products = {"fp8": FP8, "int8": torch.int8, None: dtype}[
        None if published else options.quantization
    ]
    cache = dtype if options.kv_cache_dtype == "auto" else FP8
    # A CPU has no product of 16-bit inputs with a float32 result.
    output = dtype if on_gpu else torch.float32
    # Rounding the inputs makes a product faster on a GPU, and only less exact on a CPU.
    rounds = on_gpu and published is not None and published.rounds_inputs
    if on_gpu:
        stored = published.dtypes if published else set()
        _check_eight_bits(device, {products, cache, *(stored if rounds else stored & {FP8})})
    return Precision(dtype, products, output, cache, rounds)


def _check_eight_bits(device: torch.device, used: set[torch.dtype]) -> None:
    capability, card = torch.cuda.get_device_capability(device), torch.cuda.get_device_name(device)
    if capability < (8, 0) and used & {FP8, torch.int8}:
        raise ModelError(f"on the {card} Triton has no FP8 or INT8 products; use 16 bits")
    if capability < (8, 9) and FP8 in used:
        raise ModelError(
            f'the {card} has no FP8; INT8 checkpoints and quantization="int8" need none'
        )


def choose_dtype(name: str, checkpoint_dtype: torch.dtype, device: torch.device) -> torch.dtype:
    if device.type == "cpu":
        features = torch.cpu.get_capabilities()
        native = any(features.get(feature) for feature in ("avx512_bf16", "amx_bf16"))
        fast = native and checkpoint_dtype == torch.bfloat16
        return DTYPES.get(name, torch.bfloat16 if fast else torch.float32)
    dtype = DTYPES.get(name, checkpoint_dtype)
    if dtype not in DTYPES.values():
        raise ModelError(f"the checkpoint's dtype {dtype} is not supported; set dtype")
    if dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] < 8:
        card = torch.cuda.get_device_name(device)
        raise ModelError(f"the {card} has no bfloat16; set dtype to float16 or float32")
    return dtype


class Queue:
    """One engine's ordered work on its device. On a GPU nothing here waits for that work."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    @contextmanager
    def active(self) -> Iterator[None]:
        """All tensor work happens in here, apart from a trainer's streams and autocast."""
        with torch.inference_mode(), torch.autocast(self.device.type, enabled=False):
            if self._stream is None:
                yield
            else:
                with self.on_device(), self._stream:
                    yield

    def on_device(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self.device) if self._stream else nullcontext()

    def upload(self, array: NDArray[Any]) -> Tensor:
        if self._stream is None:
            return torch.from_numpy(array)
        # PyTorch reuses a pinned block only after the copy that reads it.
        return torch.from_numpy(array).pin_memory().to(self.device, non_blocking=True)

    def download(self, tensor: Tensor) -> Tensor:
        """The result is valid once a later `mark` has been reached."""
        return tensor.to("cpu", non_blocking=True)

    def mark(self) -> Mark:
        """The moment at which the device gets through all the work given to it so far."""
        if self._stream is None:
            return time.perf_counter()
        return self._stream.record_event(torch.cuda.Event(enable_timing=True))

    def drain(self) -> None:
        if self._stream:
            self._stream.synchronize()

    def drain_device(self) -> None:
        """Wait for all streams, the caller's too."""
        if self._stream:
            torch.cuda.synchronize(self.device)

    def empty_cache(self) -> None:
        if self._stream:
            torch.cuda.empty_cache()


def wait_and_time(start: Mark, end: Mark) -> float:
    """Seconds between two marks of one queue, once the second has been reached."""
    if isinstance(start, float) or isinstance(end, float):
        return cast(float, end) - cast(float, start)
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000
