"""The engine's options. Python, the commands and the reference page all read this declaration."""

import os
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from ramet.api.fairness import FairnessOptions
from ramet.api.settings import Settings
from ramet.api.speculation import SpeculativeConfig

Location = Annotated[
    str,
    BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value),
    Field(min_length=1),
]


LogprobsMode = Literal["raw_logprobs", "temperature_logprobs", "processed_logprobs"]


class ModelOptions(Settings):
    model: Location
    """A Hugging Face Hub id or a folder."""

    tokenizer: Location | None = None
    """A Hub id or a folder to take the tokenizer from. Default: the model's."""

    revision: str | None = None
    """The model's branch, tag or commit on the Hub."""

    model_impl: Literal["auto", "ramet", "transformers"] = "auto"
    """Whose code computes the layers. auto: Ramet's where it has the family, else Transformers'."""

    trust_remote_code: bool = False
    """Run the Python code in the model's repository, if Transformers does not have the model."""

    dtype: Literal["auto", "bfloat16", "float16", "half", "float32", "float"] = "auto"
    """The precision. auto: the checkpoint's on a GPU; on a CPU, bfloat16 where the checkpoint and
    the processor both have it, otherwise float32."""

    quantization: Literal["fp8", "int8"] | None = None
    """Run the layers' products in 8 bits, weights and activations, with a scale for each row.
    Weights are quantised as they arrive."""

    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    """auto: the model's dtype. fp8 has a scale for each token and head."""

    tensor_parallel_size: PositiveInt = 1
    """The number of GPUs, or CPU processes, that each hold a part of every layer."""

    enable_expert_parallel: bool = False
    """Give each tensor-parallel rank some whole experts, in place of a part of every expert."""

    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    """cpu, cuda or cuda:N. auto: a GPU if there is one."""

    max_model_len: PositiveInt | None = None
    """The most tokens in a prompt and its output together. Default: the model's context."""

    max_num_seqs: PositiveInt | None = None
    """The most sequences that run at once. Default: 1,024 on a GPU of 64 GiB or more, else 256."""

    max_num_batched_tokens: PositiveInt | None = None
    """The most tokens in one step. Default: 8,192 on a GPU (16,384 for a small model on one of
    64 GiB or more) and 1,024 on a CPU; with a prefill_compute_share, 2,048 and 512; and at least
    twice max_num_seqs."""

    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] | None = None
    """This engine's share of the whole card. Default: 0.9, or what is free if that is less."""

    kv_cache_tokens: PositiveInt | None = None
    """The size of the KV cache. Default: the rest of the engine's share on a GPU; on a CPU, 4 GiB
    or one context if that is more, up to a quarter of the machine's memory."""

    enable_prefix_caching: bool = True
    """Compute, store and read a prefix that requests share only once."""

    enforce_eager: bool = False
    """Run without CUDA graphs. Some kernels then compile when a request first needs them."""

    async_scheduling: bool | None = None
    """Plan each step while the device runs the one before. Default: on for a GPU."""

    seed: NonNegativeInt | None = None
    """Makes a run's unseeded samples repeatable. Default: they differ in every run."""

    logprobs_mode: LogprobsMode = "raw_logprobs"
    """What generated tokens' logprobs are taken from: the model's logits, those after temperature,
    or those after penalties and filters too. Prompt logprobs are always raw."""

    weight_update_timeout: Annotated[float, Field(gt=0, le=1e6)] = 600.0
    """Seconds without a call from the trainer after which an update in several calls has failed.
    It frees the requests that `AsyncLLM`, a server or a pool holds meanwhile; `LLM` holds none."""

    speculative_config: SpeculativeConfig | None = None
    """Turns speculative decoding on, as in {"method": "suffix", "num_speculative_tokens": 8}."""

    event_log: Location | None = None
    """A file to add each step's plan to, as JSON lines without any text or tokens."""

    data_parallel_rank: NonNegativeInt = 0
    """This engine's place in a pool, for the event log. `create_engines` sets it."""

    data_parallel_size: PositiveInt = 1
    """The size of that pool. Above 1, each engine logs to NAME.dpRANK.SUFFIX."""

    max_logprobs: NonNegativeInt = 20
    """The most alternatives that `logprobs` and `prompt_logprobs` may ask for."""


class EngineOptions(FairnessOptions, ModelOptions):
    """Fields are listed from the last base to the first."""
