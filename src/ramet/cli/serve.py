"""`ramet serve`."""

import logging
import os
from typing import Annotated

import typer

from ramet.api.options import EngineOptions
from ramet.cli.flags import with_settings_flags
from ramet.server.options import ServerOptions


@with_settings_flags
def serve(
    model: Annotated[str, typer.Argument(help="A Hugging Face Hub id or a folder.")],
    server: ServerOptions,
    engine: EngineOptions,
) -> None:
    """Serve OpenAI's completions and chat, and reranking, over HTTP."""
    from ramet.server.launch import run_server

    if server.api_key is None and "RAMET_API_KEY" in os.environ:
        server = server.replace(api_key=os.environ["RAMET_API_KEY"])
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("ramet").setLevel(logging.INFO)
    run_server(engine, server)
