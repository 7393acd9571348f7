"""`ramet generate`."""

import dataclasses
import json
from typing import Annotated

import typer

from ramet.api.errors import InvalidInputError
from ramet.api.options import EngineOptions
from ramet.api.sampling import SamplingParams
from ramet.cli.flags import with_settings_flags


@with_settings_flags
def generate(
    model: Annotated[str, typer.Argument(help="A Hugging Face Hub id or a folder.")],
    prompts: Annotated[list[str], typer.Argument(help="One or more prompts.")],
    params: SamplingParams,
    options: EngineOptions,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompts without the chat template.")
    ] = False,
    as_json: Annotated[
        bool,
        typer.Option(
            "--json",
            help="Print each prompt's whole result as a line of JSON. Implied by --logprobs, "
            "--prompt-logprobs and --no-detokenize.",
        ),
    ] = False,
) -> None:
    """Answer each prompt.

    It uses the model's chat template if it has one. Sampling flags that are not given come from
    the model's generation_config.json.
    """
    if "" in prompts:
        raise InvalidInputError(f"prompt {prompts.index('')} is empty")

    from ramet.front.model_defaults import fill_unset, read_model_defaults
    from ramet.llm import LLM
    from ramet.text.chat import has_chat_template

    with LLM(**options.given()) as llm:
        params = fill_unset(params, read_model_defaults(llm.folder))
        if raw or not has_chat_template(llm.intake.tokenizer):
            results = llm.generate(prompts, params)
        else:
            results = llm.chat([[{"role": "user", "content": text}] for text in prompts], params)

    wants_logprobs = params.logprobs is not None or params.prompt_logprobs is not None
    for prompt, result in zip(prompts, results, strict=True):
        if as_json or wants_logprobs or not params.detokenize:
            print(json.dumps(dataclasses.asdict(result)))
        elif len(prompts) == params.n == 1:
            print(result.outputs[0].text)
        else:
            for output in result.outputs:
                print(f"> {prompt}\n{output.text}\n")
