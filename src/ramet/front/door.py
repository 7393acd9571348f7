"""The part of a front door that does not depend on where the step loop runs."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import transformers

from ramet.api.errors import InvalidInputError
from ramet.api.messages import EngineLimits
from ramet.api.options import EngineOptions
from ramet.api.sampling import SamplingParams
from ramet.front import checks
from ramet.front.intake import Intake, Params
from ramet.front.update_owners import UpdateOwners
from ramet.models.checkpoint import locate
from ramet.text.tokenizer import load_pretrained

if TYPE_CHECKING:
    from ramet.runner.parallel import RankLauncher


class FrontDoor(ABC):
    def __init__(
        self,
        model: str | os.PathLike[str],
        sampling_params: SamplingParams | None = None,
        *,
        rank_launcher: "RankLauncher | None" = None,
        **options: Any,
    ) -> None:
        """Loads `model`, a Hub id or a folder. `options` are the fields of `EngineOptions`.

        `sampling_params` serves the calls that give none. `rank_launcher` starts the
        tensor-parallel ranks after the first, which are otherwise child processes.
        """
        self._rank_launcher = rank_launcher
        self.update_owners = UpdateOwners()
        self.options = EngineOptions(**{"model": model, **options})
        defaults = SamplingParams() if sampling_params is None else sampling_params
        checks.check_params_type(defaults, "sampling_params")
        self._defaults = ContextVar("sampling_params", default=defaults)
        tokenizer = self.options.tokenizer
        tokenizer_folder = locate(tokenizer, weights=False) if tokenizer else None
        limits, self.folder = self._start()
        self.intake = Intake(limits, tokenizer_folder or self.folder)
        try:
            checks.check_params(defaults, limits, "sampling_params")
        except InvalidInputError:
            self.close()
            raise

    @abstractmethod
    def _start(self) -> tuple[EngineLimits, Path]:
        """Starts the engine, and returns its limits and its checkpoint's folder."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def limits(self) -> EngineLimits:
        return self.intake.limits

    @property
    def sampling_params(self) -> SamplingParams:
        """The settings for calls that give none."""
        return self._defaults.get()

    @contextmanager
    def sampling(self, **changes: Any) -> Iterator[SamplingParams]:
        """Overrides the default settings within the block, for this thread or task only."""
        token = self._defaults.set(self.sampling_params.replace(**changes))
        try:
            yield self.sampling_params
        finally:
            self._defaults.reset(token)

    def get_tokenizer(self) -> "transformers.PreTrainedTokenizerBase":
        """The model's Transformers tokenizer. Changing it does not affect the engine."""
        return self._callers_tokenizer

    @cached_property
    def _callers_tokenizer(self) -> "transformers.PreTrainedTokenizerBase":
        return load_pretrained(self.intake.tokenizer_folder)

    def _or_defaults(self, sampling_params: Params | None) -> Params:
        return self.sampling_params if sampling_params is None else sampling_params
