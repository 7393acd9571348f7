"""Ramet as stages of a Ray dataset."""

from collections.abc import Callable
from functools import partial

import pyarrow as pa
from ray import cloudpickle
from ray.data import Dataset

from ramet.api.errors import InvalidInputError
from ramet.batch.columns import check_no_clash, output_schema
from ramet.batch.config import ProcessorConfig
from ramet.batch.on_ray.feeding import PrepareWorker
from ramet.batch.on_ray.parcels import Parcel, pack
from ramet.batch.on_ray.pools import add_cpu_stage, add_engine_stage, for_workers
from ramet.batch.on_ray.postprocessing import PostprocessWorker, RowFunction, call_on_row
from ramet.batch.requests import PARAMS_COLUMN, PROMPT_COLUMNS, without_padding
from ramet.batch.template import Template
from ramet.batch.work import Row, Work, for_each


def build_processor(
    config: ProcessorConfig,
    preprocess: RowFunction | None = None,
    postprocess: RowFunction | None = None,
) -> Callable[[Dataset], Dataset]:
    """A function that adds the model's answers to a dataset's rows. Nothing runs until it is read.

    `preprocess` returns a row's `prompt` or `messages`, and maybe its `sampling_params`.
    `postprocess` sees the row with its answer, and returns the columns to add beside `error`.
    """
    if not isinstance(config, ProcessorConfig):
        raise InvalidInputError(f"config must be a ramet.batch.ProcessorConfig, not {config!r:.60}")
    for name, function in (("preprocess", preprocess), ("postprocess", postprocess)):
        if not (function is None or callable(function)):
            raise InvalidInputError(f"{name} must be a function of a row, not {function!r:.60}")
    return partial(_process, for_workers(config), preprocess, postprocess)


def _process(
    config: ProcessorConfig,
    preprocess: RowFunction | None,
    postprocess: RowFunction | None,
    dataset: Dataset,
) -> Dataset:
    # To learn an unknown schema Ray would run the dataset. The first batch is checked in any case.
    if known := dataset.schema(fetch_if_missing=False):
        _check_columns(known.names, config, preprocess)
    size = config.batch_size
    dataset = dataset.repartition(target_num_rows_per_block=size)
    dataset = add_cpu_stage(dataset, config, PreprocessWorker, preprocess, batch_size=size)
    dataset = add_engine_stage(dataset, config, None, spare_cpus=1)
    return add_cpu_stage(dataset, config, PostprocessWorker, postprocess)


class PreprocessWorker:
    """Preprocesses, applies the chat template and tokenises."""

    def __init__(self, config: ProcessorConfig, preprocess: RowFunction | None) -> None:
        self._config, self._preprocess = config, preprocess
        self._preparer = PrepareWorker(config, calls=False)
        self._read = {*_prompt_columns(config), PARAMS_COLUMN}

    def __call__(self, inputs: pa.Table) -> pa.Table:
        _check_columns(inputs.column_names, self._config, self._preprocess)
        names = [name for name in inputs.column_names if self._preprocess or name in self._read]
        rows = inputs.select(names).to_pylist()
        works = [Work(index, {}) for index in range(len(rows))]
        if self._preprocess:
            for_each(works, partial(self._apply, rows), "preprocess")
        made = [work.row for work in works]
        for work, row in zip(works, rows, strict=True):
            work.row = self._asked(row, work.row)
        parcel = self._preparer.prepare(Parcel(works, inputs))
        for work, own in zip(works, made, strict=True):
            work.row = own  # Postprocess finds the rest among the inputs.
        return pack(parcel)

    def _apply(self, rows: list[Row], work: Work) -> None:
        assert self._preprocess
        made = dict(call_on_row(self._preprocess, rows[work.index]))
        cloudpickle.dumps(made)  # What cannot travel must fail its row now, and not the job later.
        work.row = made

    def _asked(self, row: Row, made: Row) -> Row:
        # A prompt that was made takes the place of the row's messages, and the other way round.
        replaced = PROMPT_COLUMNS if made.keys() & set(PROMPT_COLUMNS) else ()
        asked = {name: row[name] for name in self._read & row.keys() if name not in replaced} | made
        return without_padding(asked, from_arrow=row)


def _prompt_columns(config: ProcessorConfig) -> list[str]:
    return Template(config.template).columns if config.template else list(PROMPT_COLUMNS)


def _check_columns(names: list[str], config: ProcessorConfig, preprocess: object) -> None:
    check_no_clash(names, output_schema(config).names)
    needed = _prompt_columns(config)
    missing = [name for name in needed if name not in names]
    if not preprocess and (missing if config.template else missing == needed):
        raise InvalidInputError(
            f"the dataset has no {' or '.join(missing)} column, only {', '.join(names)}; "
            "make the prompt with preprocess or a template"
        )
