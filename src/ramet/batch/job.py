"""A job from files to files, which goes on where it stopped."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import batched

from ramet.api.errors import InvalidInputError, RametError
from ramet.batch.columns import check_no_clash, output_row, output_schema
from ramet.batch.config import FileOptions, ProcessorConfig, RowOptions
from ramet.batch.files.journal import Counts, Entry, Journal
from ramet.batch.files.location import Location
from ramet.batch.files.output import Output
from ramet.batch.files.source import Source
from ramet.batch.files.state import State
from ramet.batch.files.writers import Writer
from ramet.batch.fingerprint import fingerprint
from ramet.batch.work import Report, Row, Work
from ramet.protocol.rerank_options import RerankOptions

Runner = Callable[[ProcessorConfig, RerankOptions | None, Iterator[list[Work]], Report], None]
"""Ends every row of the batches, in any order. The second argument is given for a Batch file."""


class FileJob:
    """Making one reads and checks the whole input, and changes nothing."""

    def __init__(
        self,
        config: ProcessorConfig,
        input_name: str,
        output_name: str,
        files: FileOptions,
        reranking: RerankOptions,
    ) -> None:
        self._config, self._files, self._reranking = config, files, reranking
        self.source = source = Source(Location.parse(input_name), config.template, files.encoding)
        self._check_settings()
        added = None if source.has_calls else output_schema(config, source.has_params)
        self._added_names: list[str] = added.names if added else []
        check_no_clash(source.columns, self._added_names)
        self.output = Output(output_name, source, files)
        self._writer = Writer(source, self.output.format, added)
        self._state = State(
            self.output, fingerprint(source, self.output.format, config, files, reranking)
        )
        self.rows_run = 0
        """In this run."""
        self.bad_rows = 0
        """Those of this run that would fail again, however often they ran."""
        self.first_error: str | None = None

    def run(self, runner: Runner, progress: Callable[[int], None] = lambda done: None) -> Counts:
        """`progress` is told how many rows are done, those of earlier runs included."""
        with self._state.locked():
            if (delivered := self._state.open(self._files)) is not None:
                return delivered
            source, part = self.source, self._files.rows_per_part
            journal = Journal(self.output.state_folder, source.rows, part, source.check_rows_read)
            try:
                if any(wanted := journal.wanted(self._files.retry_errors)):
                    self._run_rows(runner, wanted, journal, progress)
                source.check_unchanged()
                if (counts := journal.counts()).errors:  # Otherwise the output saves the last rows.
                    journal.save()
                self._state.claim_output()
                self.output.write(self._writer, journal.in_order())
            except BaseException:
                with suppress(RametError):  # The first error is the one to show.
                    journal.save()
                raise
            self._state.finish(counts)
            return counts

    def _run_rows(
        self, runner: Runner, wanted: bytes, journal: Journal, progress: Callable[[int], None]
    ) -> None:
        earlier = wanted.count(0)

        def batches() -> Iterator[list[Work]]:
            progress(earlier)
            yield from map(list, batched(self.source.works(wanted), self._config.batch_size))

        def report(works: list[Work]) -> None:
            journal.add([self._entry(work) for work in works])
            self.rows_run += len(works)
            progress(earlier + self.rows_run)

        reranking = self._reranking if self.source.has_calls else None
        runner(self._config, reranking, batches(), report)

    def _entry(self, work: Work) -> Entry:
        if work.error and not self.first_error:
            self.first_error = f"row {work.index + 1}: {work.error}"
        if work.error and work.error_code == "invalid_request":
            self.bad_rows += "max_model_len" not in work.error  # A retry may raise that.
        found = work.answer or {}
        if self.source.has_calls:
            usage, row = found.get("usage") or {}, _batch_line(work)
            tokens = usage.get("prompt_tokens"), usage.get("completion_tokens")
        else:
            row = output_row(work, self._added_names)
            tokens = found.get("num_input_tokens"), found.get("num_generated_tokens")
        return Entry(work.index, work.answer is None, tokens[0] or 0, tokens[1] or 0, row)

    def _check_settings(self) -> None:
        config = self._config
        if self.source.has_calls:
            for_rows = config.model_fields_set & {*RowOptions.model_fields}
            if unused := for_rows | config.sampling_params.model_fields_set - {"seed"}:
                raise InvalidInputError(
                    f"{min(unused)} has no use: each line of a Batch file has its own settings"
                )
        if (unused := self._reranking.model_fields_set) and (
            config.base_url or not self.source.has_calls
        ):
            raise InvalidInputError(f"{min(unused)} is for a Batch file on Ramet's own engine")


def _batch_line(work: Work) -> Row:
    """In the output format of OpenAI's Batch API."""
    request_id = uuid.uuid4().hex
    line = {"id": f"batch_req_{request_id}", "custom_id": work.row.get("custom_id")}
    if work.answer is None:
        return line | {"response": None, "error": {"code": work.error_code, "message": work.error}}
    response = {"status_code": 200, "request_id": request_id, "body": work.answer}
    return line | {"response": response, "error": None}
