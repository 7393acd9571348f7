"""`ramet rerank`."""

import sys
import warnings
from itertools import count
from pathlib import Path
from typing import Annotated, Any

import typer

from ramet.api.options import EngineOptions
from ramet.cli.flags import with_settings_flags
from ramet.rerank.settings import RerankSettings, RunOptions


def _file(help_text: str) -> Any:
    return typer.Option(help=help_text, metavar="FILE", readable=False)


@with_settings_flags
def rerank(
    model: Annotated[str, typer.Argument(help="A Hugging Face Hub id or a folder.")],
    corpus: Annotated[Path, _file("The documents: BEIR JSONL, or TSV of id and text.")],
    queries: Annotated[Path, _file("The queries, in the same forms.")],
    run: Annotated[Path, _file("The first stage: a TREC run, or MS MARCO's three columns.")],
    output: Annotated[Path, _file("The TREC run to write.")],
    run_options: RunOptions,
    settings: RerankSettings,
    options: EngineOptions,
    qrels: Annotated[Path | None, _file("TREC or BEIR judgements to evaluate with.")] = None,
) -> None:
    """Rerank the top of a first-stage run. Any file may be gzipped, with a name ending in .gz."""
    from ramet.cli.progress import show_progress, show_status
    from ramet.rerank.experiment import Experiment
    from ramet.rerank.files.trec import check_output, write_run

    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        check_output(output, filter(None, [corpus, queries, run, qrels]))
        with show_status("Reading the files"):
            experiment = Experiment(corpus, queries, run, qrels, run_options)

        from ramet.llm import LLM
        from ramet.rerank.reranker import Reranker

        with LLM(**options.given()) as llm:
            reranker = Reranker(llm, **settings.given())
            name, total = reranker.trained or settings.method, len(experiment.first_stage)
            with show_progress(name, total, "queries") as update:
                finished = count(1)
                reranked = experiment.rerank(reranker, lambda: update(next(finished)))

    write_run(output, reranked, run_options.tag)
    for line in experiment.report(reranked):
        print(line)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print("warning:", message, file=sys.stderr)
