"""`ramet batch`."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from ramet.api.errors import InvalidInputError, RametError
from ramet.api.options import EngineOptions
from ramet.api.sampling import SamplingParams
from ramet.batch.config import (
    FileOptions,
    PoolOptions,
    ProcessorConfig,
    RemoteOptions,
    RowOptions,
)
from ramet.cli.flags import with_settings_flags
from ramet.cluster.extras import require_extra
from ramet.protocol.rerank_options import RerankOptions

_RETRY_ADVICE = (
    "--retry-errors runs the failed rows again, unchanged. That helps if the engine or server "
    "failed, or with a larger --max-model-len."
)
_MENDING_ADVICE = (
    "If a row itself is at fault, mend a copy in a file of its own, and run that to another "
    "output: this job cannot go on with a changed input."
)


@with_settings_flags
def batch(
    model: Annotated[str, typer.Argument(help="A Hub id or a folder, or a server's model.")],
    input_name: Annotated[
        str, typer.Argument(metavar="INPUT", help="A file, a folder, a glob or a URI.")
    ],
    output_name: Annotated[
        str, typer.Argument(metavar="OUTPUT", help="A file, or a folder for ordered parts.")
    ],
    rows: RowOptions,
    files: FileOptions,
    pool: PoolOptions,
    remote: RemoteOptions,
    reranking: RerankOptions,
    params: SamplingParams,
    options: EngineOptions,
    concurrency: Annotated[
        str | None,
        typer.Option(metavar="N|M,N", help="Run on Ray, with N engines or from M to N."),
    ] = None,
    json_schema: Annotated[
        str | None,
        typer.Option(metavar="FILE|JSON", help="A JSON schema that every output must match."),
    ] = None,
) -> None:
    """Run a model over the rows of files.

    It reads JSONL, Parquet, CSV and OpenAI Batch files. After any interruption, the same command
    goes on where it stopped.
    """
    if json_schema is not None:
        if params.structured_outputs:
            raise InvalidInputError("give either --json-schema or --structured-outputs")
        params = params.replace(structured_outputs={"json": _read_schema(json_schema)})
    given = options.given() | rows.given() | pool.given() | remote.given()
    if concurrency is not None:
        given["concurrency"] = _read_concurrency(concurrency)
        try:
            require_extra("ray")
        except ModuleNotFoundError as error:
            raise RametError(f"--concurrency: {error}") from None
    elif unused := pool.model_fields_set & {"cpus_per_worker", "wait_for_nodes"}:
        raise InvalidInputError(f"{min(unused)} is for Ray, and needs --concurrency")
    config = ProcessorConfig(**given, sampling_params=params)

    from ramet.batch.clustered import run_on_ray
    from ramet.batch.job import FileJob
    from ramet.batch.local import run_locally
    from ramet.cli.progress import show_progress, show_status

    runner = run_locally if concurrency is None else run_on_ray
    with show_status("Reading the input"):
        job = FileJob(config, input_name, output_name, files, reranking)
    try:
        with show_progress("batch", job.source.rows, "rows") as update:
            counts = job.run(runner, update)
    except (RametError, KeyboardInterrupt):
        if job.rows_run:
            print("The same command goes on from the rows that were saved.", file=sys.stderr)
        raise
    print(
        f"{counts.rows} rows, {counts.errors} errors, {counts.input_tokens} input tokens, "
        f"{counts.generated_tokens} generated tokens; {job.rows_run} rows ran now"
    )
    if counts.errors:
        if job.first_error:
            print(f"One error is {job.first_error}", file=sys.stderr)
        if job.bad_rows < counts.errors:
            print(_RETRY_ADVICE, file=sys.stderr)
        print(_MENDING_ADVICE, file=sys.stderr)
    if counts.errors == counts.rows:
        raise RametError("every row failed")


def _read_concurrency(text: str) -> Any:
    """What is not a number stays text, for the declaration to refuse."""
    parts = [int(part) if part.strip().isdecimal() else part for part in text.split(",")]
    return parts[0] if len(parts) == 1 else tuple(parts)


def _read_schema(given: str) -> Any:
    try:
        inline = given.lstrip().startswith("{")
        return json.loads(given if inline else Path(given).expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise InvalidInputError(f"cannot read --json-schema: {error}") from None
