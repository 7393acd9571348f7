"""The columns that a row gains. An error row has the same ones, all null but `error`."""

import math
from collections.abc import Iterable, Sequence

import pyarrow as pa

from ramet.api.errors import InvalidInputError
from ramet.batch.config import ProcessorConfig
from ramet.batch.work import Row, Work
from ramet.protocol.json_text import read_json, write_json

_ALTERNATIVES = pa.list_(
    pa.list_(pa.struct({"token": pa.string(), "token_id": pa.int32(), "logprob": pa.float64()}))
)
_SAMPLE = {
    "generated_text": pa.string(),
    "generated_tokens": pa.list_(pa.int32()),
    "finish_reason": pa.string(),
}
_LOGPROBS = {"logprobs": pa.list_(pa.float64()), "top_logprobs": _ALTERNATIVES}
_PROMPT_LOGPROBS = {f"prompt_{name}": kind for name, kind in _LOGPROBS.items()}
_ENDING = {"num_input_tokens": pa.int64(), "num_generated_tokens": pa.int64(), "error": pa.string()}


def output_schema(config: ProcessorConfig, rows_have_params: bool = True) -> pa.Schema:
    """Without settings by row, it has only the columns that the job's settings can fill."""
    if config.labels:
        by_label = pa.struct(dict.fromkeys(config.labels, pa.float64()))
        fields = {"label": pa.string(), "label_scores": by_label, "label_logprobs": by_label}
        return pa.schema(fields | _ENDING)
    params, fields = config.sampling_params, dict(_SAMPLE)
    if rows_have_params or params.logprobs is not None:
        fields |= _LOGPROBS
    if rows_have_params or params.n > 1:
        fields["samples"] = pa.list_(pa.struct(_SAMPLE | _LOGPROBS))
    if rows_have_params or params.prompt_logprobs is not None:
        fields |= _PROMPT_LOGPROBS
    return pa.schema(fields | _ENDING)


def check_no_clash(inputs: Iterable[str], outputs: Iterable[str]) -> None:
    if clashes := sorted(set(inputs) & set(outputs)):
        raise InvalidInputError(
            f"the input already has the output column {', '.join(map(repr, clashes))}; "
            "rename or drop it"
        )


def output_row(work: Work, names: Sequence[str]) -> Row:
    found = work.answer or {"error": work.error}
    return {name: found.get(name) for name in names}


def plain_row(work: Work, names: Sequence[str]) -> Row:
    """`output_row`, with the alternatives, which are JSON already, read back."""
    row = output_row(work, names)
    written = row.get("top_logprobs") or row.get("prompt_top_logprobs")
    return read_json(write_json(row)) if written else row


def blank_answer(config: ProcessorConfig) -> Row:
    """That of a row for which the model had nothing to say."""
    if config.labels:
        return label_answer(dict.fromkeys(config.labels, 0.0), 0)
    sample = {"generated_text": "", "generated_tokens": [], "finish_reason": "stop"}
    return generation_answer([sample], 0, 0)


def generation_answer(samples: list[Row], input_tokens: int | None, generated: int | None) -> Row:
    """The first sample's fields are columns, and `samples` has all if there are several."""
    return samples[0] | {
        "samples": samples if len(samples) > 1 else None,
        "num_input_tokens": input_tokens,
        "num_generated_tokens": generated,
    }


def label_answer(logprobs: dict[str, float | None], input_tokens: int | None) -> Row:
    """A label whose log-probability is not known has a score of 0."""
    known = {label: value for label, value in logprobs.items() if value is not None}
    best = max(known, key=known.__getitem__)
    odds = {label: math.exp(known.get(label, -math.inf) - known[best]) for label in logprobs}
    total = sum(odds.values())
    return {
        "label": best,
        "label_scores": {label: value / total for label, value in odds.items()},
        "label_logprobs": logprobs,
        "num_input_tokens": input_tokens,
        "num_generated_tokens": 0,
    }
