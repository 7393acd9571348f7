"""The queries and bodies of the routes with which a trainer controls an engine. They are vLLM's."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from ramet.api.lifecycle import MemoryTag, PauseMode
from ramet.api.transfer import LinkInfo, Manifest
from ramet.protocol.wire import Wire

TRAINER_HEADER = "X-Trainer-Id"  # Ramet's own. It keeps two trainers' updates apart.

_INSTEAD = "send weights with ramet.rollout.sender.WeightSender, or name a safetensors folder"
_PACKED_LAYOUT = ("packed", "packed_buffer_size_bytes", "packed_num_buffers")


class PauseQuery(Wire):
    mode: PauseMode = "keep"
    clear_cache: bool = False
    """Also forget the prefix cache, and have kept requests recompute."""


class SleepQuery(Wire):
    level: Annotated[int, Field(ge=1, le=2)] = 1
    mode: PauseMode = "keep"
    """What becomes of running requests, as in a pause."""


class WakeQuery(Wire):
    tags: list[MemoryTag] = Field(default_factory=list)
    """None means all."""


class ResetQuery(Wire):
    reset_running_requests: bool = False


class _TransferBody(Wire):
    @model_validator(mode="before")
    @classmethod
    def _refuse_other_transports(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {key: _unpacked(v) if isinstance(v, dict) else v for key, v in given.items()}


class InitRequest(_TransferBody):
    init_info: LinkInfo


class UpdateRequest(_TransferBody):
    update_info: Manifest | None = None
    """The tensors that the trainer is about to broadcast."""

    path: Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00]+$")] | None = None
    """A folder of safetensors on the server's machine."""

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if (self.update_info is None) == (self.path is None):
            raise ValueError("give either update_info or path")
        return self


class FinishRequest(Wire):
    weight_version: Annotated[str, Field(min_length=1, max_length=256)] | int | None = None
    """Default: the number of updates so far."""


def _unpacked(info: dict[str, Any]) -> dict[str, Any]:
    for name in ("ipc_handles_pickled", "ipc_handles"):
        if name in info:
            raise ValueError(f"{name} is refused, since a pickle can run any code: {_INSTEAD}")
    if info.get("packed"):
        raise ValueError(f"packed is refused, since that layout is vLLM's own: {_INSTEAD}")
    return {name: value for name, value in info.items() if name not in _PACKED_LAYOUT}
