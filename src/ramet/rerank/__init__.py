"""Reranking, and label scores for prompts of your own."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ramet.rerank.labels import (
    distribution,
    expected_rating,
    label_mass,
    letter_labels,
    log_odds,
    rating_labels,
    share,
)
from ramet.rerank.results import Hit, Ranking, RerankWarning
from ramet.rerank.settings import RerankSettings

if TYPE_CHECKING:
    from ramet.rerank.reranker import Reranker

__all__ = [
    "Hit",
    "Ranking",
    "RerankSettings",
    "RerankWarning",
    "Reranker",
    "distribution",
    "expected_rating",
    "label_mass",
    "letter_labels",
    "log_odds",
    "rating_labels",
    "share",
]


def __getattr__(name: str) -> Any:
    """`Reranker` brings in Transformers, which flags and file checks must not wait for."""
    if name == "Reranker":
        return import_module("ramet.rerank.reranker").Reranker
    raise AttributeError(f"module 'ramet.rerank' has no attribute {name!r}")
