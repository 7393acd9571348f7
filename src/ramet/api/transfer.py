"""What a trainer tells an engine about weights that it broadcasts. The names are vLLM's."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from ramet.api.settings import Settings

DEFAULT_TIMEOUT_SECONDS = 300.0


class LinkInfo(Settings):
    master_address: Annotated[str, Field(min_length=1)]
    """Where the trainer, which is rank 0, listens."""

    master_port: Annotated[int, Field(ge=1, le=65535)]

    rank_offset: PositiveInt
    """This engine's rank. An engine is one rank, whatever its tensor_parallel_size."""

    world_size: Annotated[int, Field(ge=2, le=65536)]
    """The trainer and all engines."""

    timeout: Annotated[float, Field(gt=0, le=86400)] = DEFAULT_TIMEOUT_SECONDS
    """Seconds for which any one wait for the others may last."""

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.rank_offset >= self.world_size:
            raise ValueError(f"rank_offset must be below world_size={self.world_size}")
        return self


class Manifest(Settings):
    """The tensors of one round of broadcasts, in order."""

    names: list[str]
    dtype_names: list[Literal["bfloat16", "float16", "float32", "float64"]]
    shapes: list[Annotated[list[Annotated[NonNegativeInt, Field(lt=2**31)]], Field(max_length=2)]]

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if not len(self.names) == len(self.dtype_names) == len(self.shapes):
            raise ValueError("names, dtype_names and shapes must be equally long")
        return self
