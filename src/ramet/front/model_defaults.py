"""The sampling settings that a model's makers recommend."""

from pathlib import Path

from ramet.api.errors import InvalidInputError, ModelError
from ramet.api.sampling import SamplingParams
from ramet.models.checkpoint import read_json

_SAME_NAMES = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def read_model_defaults(folder: Path) -> SamplingParams:
    """The settings in `generation_config.json`. The others stay unset."""
    path = folder / "generation_config.json"
    config = read_json(path) if path.is_file() else {}
    values = {name: config.get(name) for name in _SAME_NAMES}
    values["max_tokens"] = config.get("max_new_tokens")
    if config.get("do_sample") is False:
        values["temperature"] = 0
    try:
        return SamplingParams(**{name: v for name, v in values.items() if v is not None})
    except InvalidInputError as error:
        raise ModelError(f"{path}: {error}") from None


def fill_unset(params: SamplingParams, defaults: SamplingParams) -> SamplingParams:
    given = params.given()
    if defaults.max_tokens is not None and defaults.max_tokens < params.min_tokens:
        given.setdefault("max_tokens", params.min_tokens)
    return defaults.replace(**given)
