"""Sizes a step and the KV cache so that an admitted request never runs out of device memory."""

import os
from dataclasses import dataclass

import torch

from ramet.api.errors import InvalidInputError, ModelError
from ramet.api.messages import MAX_LABELS
from ramet.api.options import EngineOptions
from ramet.kernels.work_list import Tiling
from ramet.models.spec import ModelSpec

GIB = 2**30
DEFAULT_SHARE = 0.9
CPU_CACHE_BYTES = 4 * GIB
MAX_TABLE_ENTRIES = 2**30  # Offsets into the slot tables are int32.
# Compiled kernels, cuBLAS's workspaces and the allocator's slack.
RUNTIME_BYTES = GIB // 2
COLLECTIVE_BYTES = GIB  # NCCL takes its buffers at the first sum, after the plan is made.
GRAPH_BYTES_PER_LAYER = 2**17


@dataclass(frozen=True, slots=True)
class Sizes:
    max_model_len: int
    rows: int
    step_tokens: int
    logit_rows: int  # Logits are computed for this many positions at a time.


def choose_sizes(options: EngineOptions, spec: ModelSpec, device: torch.device) -> Sizes:
    length = options.max_model_len or spec.context_length
    if length > spec.context_length:
        raise InvalidInputError(
            f"max_model_len={length} is above the model's context of {spec.context_length} tokens"
        )
    on_gpu = device.type == "cuda"
    large = on_gpu and torch.cuda.get_device_properties(device).total_memory >= 64 * GIB
    rows = options.max_num_seqs or min(1024 if large else 256, max(2**27 // length, 1))
    # A share limits only steps with decodes. A request that arrives during another must wait too.
    on_card = (16384 if large and max(spec.hidden_size, spec.mlp_size) <= 4096 else 8192, 2048)
    usual_tokens = (on_card if on_gpu else (1024, 512))[bool(options.prefill_compute_share)]
    step_tokens = options.max_num_batched_tokens or max(usual_tokens, 2 * rows)
    if (options.max_num_seqs or 0) > step_tokens:
        raise InvalidInputError(
            f"max_num_seqs={rows} is above max_num_batched_tokens={step_tokens}, "
            "but every running sequence needs a token in every step"
        )
    rows = min(rows, step_tokens)
    if rows * length > MAX_TABLE_ENTRIES:
        raise InvalidInputError(
            f"max_num_seqs={rows} times max_model_len={length} is above 2**30; lower one of them"
        )
    return Sizes(length, rows, step_tokens, min(512 if large else 128, step_tokens))


def working_bytes(
    spec: ModelSpec,
    sizes: Sizes,
    tiling: Tiling,
    dtype: torch.dtype,
    graphs: int,
    max_logprobs: int,
) -> int:
    """An upper bound on all that the runner holds on a GPU besides weights and the cache."""
    queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    kept = 2 * spec.hidden_size + queries
    in_a_layer = 3 * spec.hidden_size + 4 * queries + 4 * keys + 3 * spec.mlp_size
    if mixture := spec.traits.mixture:  # Each choice's rows, and each expert's score and group.
        in_a_layer += mixture.choices * (spec.hidden_size + 2 * mixture.width) + 4 * mixture.experts
    if spec.survey:  # Transformers keeps more at once, and norms in float32.
        in_a_layer += 8 * spec.hidden_size + 4 * queries + 2 * spec.mlp_size
    # Twice: the allocator cannot always fit a freed block to the next need.
    activations = sizes.step_tokens * (kept + 2 * in_a_layer) * dtype.itemsize
    tables = sizes.max_model_len * (3 * sizes.rows + spec.head_dim)  # With two uploads in flight.
    sampling = 2 * (sizes.logit_rows + sizes.rows) * spec.vocab_size
    picked = 8 * (sizes.rows * MAX_LABELS + sizes.logit_rows * min(max_logprobs, spec.vocab_size))
    parts = tiling.max_parts * (queries * dtype.itemsize // 4 + spec.heads + 3)
    captured = graphs * spec.layers * GRAPH_BYTES_PER_LAYER * (4 if spec.survey else 1)
    return activations + 4 * (tables + sampling + picked + parts) + captured + RUNTIME_BYTES


def choose_cache_tokens(
    options: EngineOptions,
    device: torch.device,
    sizes: Sizes,
    *,
    token_bytes: int,
    weight_bytes: int,
    working: int,
) -> int:
    if device.type == "cpu":
        quarter = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4
        wanted = max(CPU_CACHE_BYTES, sizes.max_model_len * token_bytes)
        tokens = options.kv_cache_tokens or min(min(wanted, quarter) // token_bytes, 2**24)
    else:
        budget = _gpu_budget(options, device)
        room = (budget - weight_bytes - working) // token_bytes
        tokens = options.kv_cache_tokens or min(room, 2**26)
        if not 1 < tokens <= room:
            raise ModelError(
                f"the engine may use {budget / GIB:.1f} GiB of the GPU, but needs "
                f"{weight_bytes / GIB:.1f} for weights, {working / GIB:.1f} for running steps and "
                f"{max(tokens, sizes.max_model_len) * token_bytes / GIB:.1f} for the KV cache; "
                "raise gpu_memory_utilization, or lower kv_cache_tokens, max_num_seqs, "
                "max_model_len or max_num_batched_tokens"
            )
    if tokens < (options.max_model_len or 0):
        raise ModelError(
            f"max_model_len={options.max_model_len}, but the KV cache has room for only {tokens} "
            "tokens; lower it, or give the cache more memory"
        )
    return tokens


def _gpu_budget(options: EngineOptions, device: torch.device) -> int:
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    share = options.gpu_memory_utilization
    if share is None:
        return min(int(DEFAULT_SHARE * total), free)
    if share * total > free:
        raise ModelError(
            f"gpu_memory_utilization={share} asks for {share * total / GIB:.1f} GiB, but only "
            f"{free / GIB:.1f} GiB of the GPU is free; lower it, or leave it unset"
        )
    return int(share * total)
