"""Finds a Hugging Face checkpoint, and reads its files."""

import json
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.utils import httpx
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from ramet.api.errors import ModelError

SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
WEIGHT_INDEX = "model.safetensors.index.json"
_EIGHT_BITS = {"F8_E4M3": torch.float8_e4m3fn, "I8": torch.int8}


class _BarIfSlow(tqdm):
    """A model that is cached already shows no download bar."""

    _lock = threading.RLock()  # Its own is a semaphore, which a killed engine process would leak.

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **(options | {"delay": 1.0, "leave": False, "disable": None}))


def locate(
    name: str, revision: str | None = None, *, weights: bool = True, also: Sequence[str] = ()
) -> Path:
    """The folder `name`, or else a local copy of that Hub repository, with the files `also`."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists() or name.startswith((".", "/", "~")):
        raise ModelError(f"model {name!r} is not a folder")
    patterns = [*SMALL_FILES, "model*.safetensors"] if weights else SMALL_FILES
    try:
        folder = snapshot_download(
            name,
            revision=revision,
            allow_patterns=[*patterns, *also],
            ignore_patterns=["*/*"],
            tqdm_class=_BarIfSlow,
        )
    except (OSError, ValueError, httpx.HTTPError) as error:
        cause = " ".join(str(error).split())
        raise ModelError(
            f"model {name!r} is not a folder, and could not be fetched from the Hub: {cause}"
        ) from error
    return Path(folder)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object")
    return content


def eos_token_ids(folder: Path, tokenizer_folder: Path) -> list[int]:
    """Those of both configs, and the tokenizer's: many chat models name theirs only there."""

    def read(path: Path) -> dict[str, Any]:
        return read_json(path) if path.exists() else {}

    ids: set[int] = set()
    for name in ("config.json", "generation_config.json"):
        given = read(folder / name).get("eos_token_id")
        ids.update([given] if isinstance(given, int) else given or [])
    if spelling := read(tokenizer_folder / "tokenizer_config.json").get("eos_token"):
        spelling = spelling["content"] if isinstance(spelling, dict) else spelling
        added = read(tokenizer_folder / "tokenizer.json").get("added_tokens", [])
        ids.update(token["id"] for token in added if token["content"] == spelling)
    return sorted(ids)


def check_no_adapter(folder: Path) -> None:
    """Transformers would apply it, so the weights beside it are not the model."""
    merged = _is_published(folder) and (folder / "config.json").exists()
    if (folder / "adapter_config.json").exists() and not merged:
        raise ModelError(
            f"{folder} holds a PEFT adapter, which Ramet does not apply; save the result of "
            "merge_and_unload() to a new folder, or remove adapter_config.json if the weights "
            "here are merged already"
        )


def weight_files(folder: Path) -> list[Path]:
    """The checkpoint's shards, each checked to be whole."""
    check_no_adapter(folder)
    single = folder / "model.safetensors"
    if single.exists():
        files = [single]
        _check_unrivalled(single)
    elif (folder / WEIGHT_INDEX).exists():
        files = _shards(folder)
    else:
        raise ModelError(
            f"{folder} has no model.safetensors or {WEIGHT_INDEX}; Ramet reads only safetensors"
        )
    for file in files:
        with _open(file):
            pass
    return files


def read_weights(files: list[Path]) -> Iterator[tuple[str, Tensor]]:
    for file in files:
        with _open(file) as shard:
            for name in shard.offset_keys():
                yield name, shard.get_tensor(name)


def read_outline(files: list[Path]) -> Iterator[tuple[str, Tensor]]:
    """Tensors without values, in float32 unless they are in FP8 or INT8."""
    for file in files:
        with _open(file) as shard:
            for name in shard.offset_keys():
                header = shard.get_slice(name)
                dtype = _EIGHT_BITS.get(header.get_dtype(), torch.float32)
                yield name, torch.empty(header.get_shape(), dtype=dtype, device="meta")


def _is_published(folder: Path) -> bool:
    """Nobody saves to the Hub's cache, so its weights are those that their authors meant."""
    return folder.absolute().match("models--*/snapshots/*")


def _shards(folder: Path) -> list[Path]:
    names = read_json(folder / WEIGHT_INDEX).get("weight_map", {}).values()
    return [folder / name for name in sorted({*names})]


def _check_unrivalled(single: Path) -> None:
    """Saving shards leaves an earlier single file in place."""
    folder = single.parent
    if _is_published(folder) or not (folder / WEIGHT_INDEX).exists():
        return
    shards = [shard for shard in _shards(folder) if shard != single]
    if all(map(Path.exists, shards)) and not _holds_all(single, shards):
        raise ModelError(
            f"{folder} has different weights in {single.name} and in the shards of "
            f"{WEIGHT_INDEX}; remove whichever is stale"
        )


def _holds_all(single: Path, shards: list[Path]) -> bool:
    def raw(tensor: Tensor) -> Tensor:
        return tensor.flatten().view(torch.uint8)

    with _open(single) as file:
        names = set(file.keys())
        return all(
            name in names and torch.equal(raw(file.get_tensor(name)), raw(tensor))
            for name, tensor in read_weights(shards)
        )


@contextmanager
def _open(file: Path) -> Iterator[Any]:
    try:
        with safe_open(file, framework="pt") as shard:
            yield shard
    except (SafetensorError, OSError) as error:
        raise ModelError(
            f"weights file {file} is missing, truncated or damaged: {error}"
        ) from error
