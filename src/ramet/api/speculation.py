"""Speculative decoding's settings."""

from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import Field

from ramet.api.settings import Settings

MAX_DRAFT_TOKENS = 64


class SpeculativeConfig(Settings):
    method: Literal["suffix"]
    """suffix matches a request's own text, and the outputs of requests with the same prompt."""

    num_speculative_tokens: Annotated[int, Field(ge=1, le=MAX_DRAFT_TOKENS)] = 8
    """The longest draft."""

    horizon: Callable[..., int] | Literal["auto"] = "auto"
    """How many draft tokens a request that sets no `speculation_horizon` verifies: auto, or a
    function of the `EngineRequest` and its draft's length."""
