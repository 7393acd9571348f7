"""The settings of a batch job. Python, the command and the reference page read them here."""

from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from ramet.api.options import EngineOptions
from ramet.api.sampling import SamplingParams
from ramet.api.settings import Settings, expecting
from ramet.batch.template import Template

Text = Annotated[str, Field(min_length=1)]
Format = Literal["jsonl", "parquet", "csv", "tsv"]
_Count = Annotated[int, Field(strict=True, gt=0)]


def _range(pair: Any, parse: ValidatorFunctionWrapHandler) -> Any:
    least, most = parse(pair)
    if least > most or not isinstance(pair, tuple | list):
        raise ValueError
    return least, most


def _at_commas(labels: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(map(str.strip, labels[0].split(","))) if len(labels) == 1 else labels


Concurrency = Annotated[
    _Count | Annotated[tuple[_Count, _Count], WrapValidator(_range)],
    expecting("a positive integer such as 2, or a pair (m, n) with 1 <= m <= n such as (1, 4)"),
]


class RowOptions(Settings):
    template: Text | None = None
    """Makes each row's prompt from its columns, as in "Translate: {text}". It is sent as a user's
    message if the model has a chat template."""

    raw: bool = False
    """Continue the filled template without the chat template."""

    labels: Annotated[tuple[Text, ...], AfterValidator(_at_commas)] = ()
    """Score these words as the next token, in place of generating. One value is split at commas,
    as in yes,no."""

    chat_template_kwargs: dict[str, Any] | None = None
    """More variables for the chat template, such as `enable_thinking`."""

    @model_validator(mode="after")
    def _check_rows(self) -> Self:
        if self.template is not None:
            Template(self.template)
        elif self.raw:
            raise ValueError("raw needs a template; a prompt column is always continued as it is")
        if len(self.labels) == 1 or len(set(self.labels) - {""}) < len(self.labels):
            raise ValueError("labels must be two or more different words")
        return self


class PoolOptions(Settings):
    batch_size: PositiveInt = 64
    """The rows that are tokenised and sent to an engine together."""

    max_concurrent_batches: PositiveInt = 64
    """The most batches' worth of rows that one engine or client works on at once."""

    cpus_per_worker: PositiveFloat = 1.0
    """The CPUs that Ray reserves for each engine, or for each of its tensor-parallel ranks."""

    wait_for_nodes: bool = False
    """Wait for a Ray cluster that is too small to grow, in place of refusing the job."""


class RemoteOptions(Settings):
    base_url: Text | None = None
    """Send the rows to this OpenAI-compatible server, as in http://localhost:8000/v1. The model
    is then the name that it serves."""

    api_key: SecretStr | None = None
    """The server's key. Default: the environment variable RAMET_API_KEY, which other users cannot
    read in a list of processes."""

    max_concurrent_requests: PositiveInt = 256
    """The most requests that each client has at the server."""

    request_timeout: PositiveFloat = 600.0
    """Seconds after which a request is given up, and tried again."""

    max_retries: NonNegativeInt = 8
    """How often a request is tried again after a timeout, a lost connection, 408, 429 or 5xx."""

    @model_validator(mode="after")
    def _check_server(self) -> Self:
        if self.base_url is None:
            if stray := sorted(
                self.model_fields_set & {*RemoteOptions.model_fields} - {"base_url"}
            ):
                raise ValueError(f"{stray[0]} needs a base_url")
            return self
        url = urlsplit(self.base_url)
        if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
            raise ValueError("base_url must be like http://localhost:8000/v1")
        if url.username or url.password or url.query:
            raise ValueError("base_url cannot hold credentials or a query; use api_key")
        return self


class ProcessorConfig(RemoteOptions, PoolOptions, RowOptions, EngineOptions):
    """Takes every engine option too, as `LLM` does."""

    concurrency: Concurrency = 1
    """The number of engines, or the least and the most of a pool that grows with its load."""

    sampling_params: SamplingParams = SamplingParams()
    """A row's own `sampling_params` override these, field by field."""

    @model_validator(mode="after")
    def _check_stage(self) -> Self:
        unused = self.engine_options().model_fields_set - {"model", "seed"}
        if self.base_url and unused:
            raise ValueError(
                f"{min(unused)} is for Ramet's own engine, and base_url names a server"
            )
        if self.labels and (unused := self.sampling_params.model_fields_set - {"seed"}):
            raise ValueError(f"labels are scored without generating, so {min(unused)} has no use")
        return self

    def concurrency_tuple(self, static: bool = False) -> tuple[int, int]:
        """The least and the most workers. An integer n is (1, n), or if `static` (n, n)."""
        if isinstance(self.concurrency, tuple):
            return self.concurrency
        return self.concurrency if static else 1, self.concurrency

    def engine_options(self) -> EngineOptions:
        given = self.given()
        return EngineOptions(**{n: given[n] for n in EngineOptions.model_fields if n in given})

    def default_params(self) -> SamplingParams:
        """Rows reach engines in any order, so an engine's seed is only of use as each row's."""
        if self.seed is None or self.sampling_params.seed is not None:
            return self.sampling_params
        return self.sampling_params.replace(seed=self.seed)


class FileOptions(Settings):
    encoding: Text = "utf-8-sig"
    """Of JSONL and CSV input, such as cp1252 or utf-16. utf-8-sig is UTF-8 with or without a
    byte-order mark."""

    output_format: Format | None = None
    """Of a folder's parts. Default: the input's."""

    rows_per_part: PositiveInt = 4096
    """The rows in each part of a folder, and the most finished rows that wait to be saved."""

    retry_errors: bool = False
    """Run the rows that failed again."""

    overwrite: bool = False
    """Replace an existing output, or another job's saved rows."""

    @model_validator(mode="after")
    def _check_files(self) -> Self:
        try:
            "".encode(self.encoding)
        except LookupError:
            raise ValueError(f"encoding {self.encoding!r} is unknown") from None
        if self.overwrite and self.retry_errors:
            raise ValueError("overwrite discards the rows that retry_errors keeps; give one")
        return self
