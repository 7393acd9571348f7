"""Ramet: an LLM inference engine that computes, stores and reads shared prefixes once."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ramet.api.errors import EngineError, InvalidInputError, ModelError, RametError
    from ramet.api.results import CompletionDelta, CompletionOutput, LabelScores, RequestOutput
    from ramet.api.sampling import SamplingParams
    from ramet.api.stats import Stats
    from ramet.api.structured import StructuredOutputsParams
    from ramet.async_llm import AsyncLLM
    from ramet.llm import LLM
    from ramet.rerank.reranker import Reranker

__all__ = [
    "LLM",
    "AsyncLLM",
    "CompletionDelta",
    "CompletionOutput",
    "EngineError",
    "InvalidInputError",
    "LabelScores",
    "ModelError",
    "RametError",
    "RequestOutput",
    "Reranker",
    "SamplingParams",
    "Stats",
    "StructuredOutputsParams",
]

_HOMES = {
    "LLM": "llm",
    "AsyncLLM": "async_llm",
    "CompletionDelta": "api.results",
    "CompletionOutput": "api.results",
    "EngineError": "api.errors",
    "InvalidInputError": "api.errors",
    "LabelScores": "api.results",
    "ModelError": "api.errors",
    "RametError": "api.errors",
    "RequestOutput": "api.results",
    "Reranker": "rerank.reranker",
    "SamplingParams": "api.sampling",
    "Stats": "api.stats",
    "StructuredOutputsParams": "api.structured",
}


def __getattr__(name: str) -> Any:
    """Import on first use: torch takes seconds, and `ramet --help` must not wait for it."""
    if name == "__version__":
        return import_module("importlib.metadata").version("ramet")
    if name not in _HOMES:
        raise AttributeError(f"module 'ramet' has no attribute {name!r}")
    return getattr(import_module(f"ramet.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
