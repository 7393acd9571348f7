"""Prints docs/options.md, from the declarations."""

from ramet.api.chat import ChatOptions
from ramet.api.options import EngineOptions
from ramet.api.sampling import SamplingParams
from ramet.api.settings import Settings
from ramet.batch.config import FileOptions, PoolOptions, RemoteOptions, RowOptions
from ramet.cli.declarations import declarations
from ramet.rerank.settings import RerankSettings, RunOptions
from ramet.server.options import ServerOptions

_INTRODUCTION = """\
# Options

<!-- Written by `make docs` from the declarations in src/ramet/. Edit those, not this page. -->

An unknown name or a bad value is refused before any work starts. On the command line,
`max_model_len` is `--max-model-len`, a bool is `--name` or `--no-name`, a list is a repeated flag
and a dict is JSON.
"""

_BATCH = "Keyword arguments of `ProcessorConfig`, and flags of `ramet batch`."
_SECTIONS: list[tuple[str, str, type[Settings]]] = [
    (
        "Engine options",
        "Keyword arguments of `LLM` and `AsyncLLM`, and flags of every command that runs a model.",
        EngineOptions,
    ),
    (
        "Sampling parameters",
        "Fields of `SamplingParams`, and flags of `ramet generate` and `ramet batch`.",
        SamplingParams,
    ),
    ("Chat options", "Keyword arguments of `chat` and `stream_chat`.", ChatOptions),
    (
        "Reranker settings",
        "Keyword arguments of `Reranker`, and flags of `ramet rerank`.",
        RerankSettings,
    ),
    ("Run options", "Further flags of `ramet rerank`.", RunOptions),
    (
        "Server options",
        "Flags of `ramet serve`. `ramet batch` takes the two for reranking, for Batch files.",
        ServerOptions,
    ),
    ("Batch rows", _BATCH, RowOptions),
    ("Batch pools", _BATCH, PoolOptions),
    ("Batch clients", _BATCH, RemoteOptions),
    ("Batch files", "Further flags of `ramet batch`.", FileOptions),
]


def reference_page() -> str:
    lines = [_INTRODUCTION]
    for title, use, settings in _SECTIONS:
        lines += [f"## {title}\n", f"{use}\n", "| Name | Takes | Default | Meaning |"]
        lines.append("|---|---|---|---|")
        for declared in declarations(settings):
            default = "" if declared.default is None else f"`{declared.default}`"
            takes = declared.values.replace("|", ", ")
            lines.append(f"| `{declared.name}` | {takes} | {default} | {declared.description} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(reference_page(), end="")
