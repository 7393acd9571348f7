"""Speculative decoding's settings."""

import inspect
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from ramet.api.settings import Settings, expecting

MAX_DRAFT_TOKENS = 64
_HORIZONS = "auto or a function; for a fixed number, set speculation_horizon in SamplingParams"


def _as_text(value: object) -> object:
    return str(value) if isinstance(value, os.PathLike) else value


class SpeculativeConfig(Settings):
    method: Literal["suffix", "eagle3"]
    """suffix matches a request's own text, and the outputs of requests with the same prompt.
    eagle3 runs a head that was trained for the model."""

    model: Annotated[str | None, BeforeValidator(_as_text)] = None
    """The eagle3 head: a Hugging Face Hub id or a folder."""

    revision: str | None = None
    """The head's branch, tag or commit on the Hub."""

    num_speculative_tokens: Annotated[int, Field(ge=1, le=MAX_DRAFT_TOKENS)] = 8
    """The longest draft. Default: 8 for suffix, and 3 for eagle3."""

    horizon: Annotated[Callable[..., int] | Literal["auto"], expecting(_HORIZONS)] = "auto"
    """How many draft tokens a request that sets no `speculation_horizon` verifies: auto, or a
    function of the `EngineRequest` and its draft's length."""

    @model_validator(mode="before")
    @classmethod
    def _shorter_for_a_head(cls, given: Any) -> Any:
        """Not a default factory, which would add a fault of its own to any other field's."""
        has_head = isinstance(given, dict) and given.get("method") == "eagle3"
        return {"num_speculative_tokens": 3} | given if has_head else given

    @field_validator("horizon")
    @classmethod
    def _check_arguments(cls, horizon: Any) -> Any:
        if callable(horizon):
            try:
                with suppress(ValueError):  # Compiled functions may have no signature.
                    inspect.signature(horizon).bind("request", "draft_length")
            except TypeError:
                raise ValueError("must take a request and its draft's length") from None
        return horizon

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        if self.method == "eagle3" and not self.model:
            raise ValueError("method eagle3 needs a model: the folder or Hub id of its head")
        if self.method == "suffix" and (self.model or self.revision):
            raise ValueError("method suffix takes no model and no revision")
        return self
