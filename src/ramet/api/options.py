"""The engine's options. Python, the commands and the reference page all read this declaration."""

import os
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from ramet.api.fairness import FairnessOptions
from ramet.api.settings import Settings

Location = Annotated[
    str,
    BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value),
    Field(min_length=1),
]


class ModelOptions(Settings):
    model: Location
    """A Hugging Face Hub id or a folder."""

    tokenizer: Location | None = None
    """A Hub id or a folder to take the tokenizer from. Default: the model's."""

    revision: str | None = None
    """The model's branch, tag or commit on the Hub."""

    dtype: Literal["auto", "bfloat16", "float16", "half", "float32", "float"] = "auto"
    """The precision. auto: the checkpoint's on a GPU; on a CPU, bfloat16 where the checkpoint and
    the processor both have it, otherwise float32."""

    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    """cpu, cuda or cuda:N. auto: a GPU if there is one."""

    max_model_len: PositiveInt | None = None
    """The most tokens in a prompt and its output together. Default: the model's context."""

    max_num_seqs: PositiveInt | None = None
    """The most sequences that run at once. Default: 1,024 on a GPU of 64 GiB or more, else 256."""

    max_num_batched_tokens: PositiveInt | None = None
    """The most tokens in one step. Default: 8,192 on a GPU and 1,024 on a CPU, or a quarter of
    that with a prefill_compute_share."""

    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] | None = None
    """This engine's share of the whole card. Default: 0.9, or what is free if that is less."""

    kv_cache_tokens: PositiveInt | None = None
    """The size of the KV cache. Default: the rest of the engine's share on a GPU; on a CPU, 4 GiB
    or one context if that is more, up to a quarter of the machine's memory."""

    enable_prefix_caching: bool = True
    """Compute, store and read a prefix that requests share only once."""

    enforce_eager: bool = False
    """Run without CUDA graphs."""

    async_scheduling: bool | None = None
    """Plan each step while the device runs the one before. Default: on for a GPU."""

    seed: NonNegativeInt | None = None
    """Makes a run's unseeded samples repeatable. Default: they differ in every run."""

    max_logprobs: NonNegativeInt = 20
    """The most alternatives that `logprobs` and `prompt_logprobs` may ask for."""


class EngineOptions(FairnessOptions, ModelOptions):
    """Fields are listed from the last base to the first."""
