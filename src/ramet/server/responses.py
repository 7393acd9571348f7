"""JSON, errors and server-sent events as HTTP responses."""

from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import aclosing
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ramet.api.errors import RametError
from ramet.protocol.errors import ApiError, as_api_error
from ramet.protocol.json_text import write_json
from ramet.protocol.wire import Json

_ERROR_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}


def json_response(body: Any) -> Response:
    return Response(write_json(body), media_type="application/json")


def error_response(error: ApiError, headers: Mapping[str, str] | None = None) -> Response:
    headers = headers or _ERROR_HEADERS.get(error.status)
    return Response(error.to_json(), error.status, headers, "application/json")


class EventStream(Response):
    """Writes each batch of events at once. An error becomes the last event before `[DONE]`."""

    media_type = "text/event-stream"

    def __init__(self, batches: AsyncGenerator[Iterable[Json], None]) -> None:
        self._batches = batches
        self.status_code, self.background = 200, None
        self.init_headers({"cache-control": "no-cache", "x-accel-buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        ending = b"data: [DONE]\n\n"
        try:
            async with aclosing(self._batches) as batches:
                async for batch in batches:
                    if body := b"".join([b"data: %b\n\n" % write_json(event) for event in batch]):
                        await send({"type": "http.response.body", "body": body, "more_body": True})
        except RametError as error:
            failure = as_api_error(error)
            scope["visit"].status = failure.status
            ending = b"data: %b\n\n%b" % (failure.to_json(), ending)
        await send({"type": "http.response.body", "body": ending})
