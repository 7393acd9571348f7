"""The server's own options. The command and the reference page read this declaration."""

from pathlib import Path
from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, StringConstraints

from ramet.api.errors import InvalidInputError
from ramet.protocol.limits import RequestLimits
from ramet.protocol.rerank_options import RerankOptions

Text = Annotated[str, Field(min_length=1)]


class ServerOptions(RerankOptions, RequestLimits):
    max_body_bytes: PositiveInt = 16 * 2**20
    """The size of the largest request body."""

    max_queue_length: PositiveInt = 8192
    """The most sequences that may be unfinished at once, running or waiting. A sample, a document
    and an item are one each."""

    host: Text = "127.0.0.1"
    """The address to listen on. 0.0.0.0 is every IPv4 interface."""

    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    """0 takes a free one, and logs it."""

    api_key: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)] | None = None
    """Required as a bearer token on every route but /health. Default: the environment variable
    RAMET_API_KEY, which other users cannot read in a list of processes."""

    enable_control: bool = False
    """Serve the routes that change the engine."""

    served_model_name: tuple[Text, ...] = ()
    """The names that requests may use for the model. Default: MODEL, as it was given."""

    chat_template: Text | None = None
    """A file with a Jinja template to use for chat in place of the model's."""

    timeout_keep_alive: PositiveInt = 75
    """Seconds for which an idle connection stays open. Keep it above the load balancer's."""

    body_timeout: PositiveFloat = 120.0
    """Seconds within which a request's body must follow its headers."""

    drain_timeout: NonNegativeFloat = 25.0
    """Seconds for which requests may go on after SIGTERM."""

    access_log: bool = True
    """Log each request's id, route, status and duration."""

    def read_chat_template(self) -> str | None:
        if self.chat_template is None:
            return None
        try:
            return Path(self.chat_template).expanduser().read_text(encoding="utf-8")
        except (OSError, UnicodeError) as error:
            raise InvalidInputError(f"cannot read the chat_template file: {error}") from None
