"""What a job's results depend on. Settings at their defaults are left out, so that a release
which adds one still knows the jobs of earlier releases."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ramet.api.errors import ModelError
from ramet.batch.config import FileOptions, Format, ProcessorConfig, RowOptions
from ramet.batch.files.source import Source
from ramet.protocol.rerank_options import RerankOptions

_ENGINE_OPTIONS = {
    "dtype",
    "quantization",
    "kv_cache_dtype",
    "max_model_len",
    "logprobs_mode",
}
_MODEL_FILES = (
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "*.safetensors",  # An index may give the shards any names.
    "*.safetensors.index.json",
    "tokenizer*",
    "*.tiktoken",
    "*_tokens*.json",
    "vocab.json",
    "merges.txt",
    "tekken.json",
    "chat_template.*",
)


def fingerprint(
    source: Source,
    output_format: Format,
    config: ProcessorConfig,
    files: FileOptions,
    reranking: RerankOptions,
) -> dict[str, Any]:
    found: dict[str, Any] = {"input": source.digest(), "output_format": output_format}
    # Answers are saved by row number, and another release might count the same bytes otherwise.
    found["rows"] = source.rows
    if partitions := source.partitions_digest():
        found["partitions"] = partitions
    if config.base_url:  # The server may move, and its defaults are not ours.
        found["model"] = f"served {config.model}"
        params = config.default_params().model_dump(mode="json", exclude_unset=True)
    else:
        found["model"] = _identify(config.model, config.revision)
        params = config.default_params().model_dump(mode="json", exclude_defaults=True)
    if config.tokenizer:
        found["tokenizer"] = _identify(config.tokenizer, None)
    params.pop("speculation_horizon", None)
    settings = {*_ENGINE_OPTIONS, *RowOptions.model_fields}
    found |= config.model_dump(mode="json", include=settings, exclude_defaults=True)
    found |= files.model_dump(include={"encoding"}, exclude_defaults=True)
    return found | params | reranking.model_dump(mode="json", exclude_defaults=True)


def _identify(name: str, revision: str | None) -> str:
    """A folder by its files' contents, and a model on the Hub by its commit."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        from ramet.models.checkpoint import locate  # Brings in torch.

        return f"commit {locate(name, revision, weights=False).name}"
    files = sorted({file for pattern in _MODEL_FILES for file in folder.glob(pattern)})
    with ThreadPoolExecutor() as threads:
        digests = threads.map(_digest, filter(Path.is_file, files))
        return hashlib.sha256(b"".join(digests)).hexdigest()


def _digest(file: Path) -> bytes:
    try:
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").digest()
    except OSError as error:
        raise ModelError(f"cannot read {file}: {error.strerror}") from None
