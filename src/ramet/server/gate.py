"""What every request passes through before a route sees it."""

import asyncio
import hmac
import logging
import re
import time
import traceback
import uuid
from collections.abc import Awaitable
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ramet.api.errors import RametError
from ramet.protocol.control import TRAINER_HEADER
from ramet.protocol.errors import ApiError, as_api_error
from ramet.server.responses import error_response
from ramet.server.service import Service, Visit
from ramet.server.trainer_routes import RELEASING_PATHS, UPDATE_PATHS

CLIENT_LEFT = 499  # As nginx has it.
_REQUEST_ID = re.compile(r"[\w.:=/+-]{1,128}", re.ASCII)  # Safe in a header and in a log line.
_PROBES = ("/health", "/metrics")  # Not logged, and a drain does not wait for them.

log = logging.getLogger("ramet.server")


class _ClientLeftError(Exception):
    pass


class Gate:
    """Names the request, checks its key and size, cancels it if its client leaves, and logs it.

    Nothing that a client sent is logged, except a well-formed request id.
    """

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service = app, service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        given = headers.get("x-request-id", "")
        visit = scope["visit"] = Visit(given if _REQUEST_ID.fullmatch(given) else uuid.uuid4().hex)

        def send_with_id(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                visit.status = message["status"]
                named = (b"x-request-id", visit.request_id.encode())
                message["headers"] = [*message["headers"], named]
                if visit.status >= 400:
                    return refuse(message)
            return send(message)

        async def refuse(message: Message) -> None:
            await self._fail_any_update(scope, headers, visit)
            await send(message)

        try:
            self._let_in(scope["path"], headers, visit)
            body = await self._read_in_time(headers, receive)
            await self._answer(scope, body, receive, send_with_id)
        except _ClientLeftError:
            visit.status = CLIENT_LEFT
            await self._fail_any_update(scope, headers, visit)
        except Exception as error:
            refusal = as_api_error(error) if isinstance(error, RametError) else _bug(error, visit)
            if not visit.status:
                await error_response(refusal)(scope, receive, send_with_id)
            visit.status = refusal.status
        finally:
            self._service.leave(visit)
            self._record(scope, visit)

    def _let_in(self, path: str, headers: Headers, visit: Visit) -> None:
        if (key := self._service.options.api_key) is not None and path != "/health":
            scheme, _, token = headers.get("authorization", "").partition(" ")
            right = hmac.compare_digest(token.strip().encode("latin-1"), key.encode())
            if scheme.lower() != "bearer" or not right:
                message = "the API key is missing or wrong: send it as 'Authorization: Bearer KEY'"
                raise ApiError(401, message, code="invalid_api_key")
        if path not in _PROBES:
            self._service.visits.add(visit)  # First, so that a drain that begins now sees it.
            if path in RELEASING_PATHS:
                self._service.backend.llm.update_owners.name_caller(headers.get(TRAINER_HEADER))
            else:
                self._service.check_ready()

    async def _fail_any_update(self, scope: Scope, headers: Headers, visit: Visit) -> None:
        """Only for the trainer's own calls: it has the key, and is not a web page."""
        service = self._service
        is_trainer = visit in service.visits and "origin" not in headers
        if service.options.enable_control and scope["path"] in UPDATE_PATHS and is_trainer:
            with suppress(RametError):  # The engine is not up.
                await service.backend.llm.abandon_weight_update()

    async def _read_in_time(self, headers: Headers, receive: Receive) -> bytes:
        try:
            async with asyncio.timeout(seconds := self._service.options.body_timeout):
                return await self._read_body(headers, receive)
        except TimeoutError:
            raise ApiError(408, f"the body took over {seconds:g} s (body_timeout)") from None

    async def _read_body(self, headers: Headers, receive: Receive) -> bytes:
        most, body, more = self._service.options.max_body_bytes, bytearray(), True
        declared = int(headers.get("content-length", 0))
        while more and max(declared, len(body)) <= most:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise _ClientLeftError
            body += message["body"]
            more = message["more_body"]
        if max(declared, len(body)) > most:
            raise ApiError(413, f"the body is above the limit of {most} bytes (max_body_bytes)")
        # A web page can send other types to a local server without the browser asking first.
        if body and not headers.get("content-type", "").lower().startswith("application/json"):
            raise ApiError(415, "send the body with 'Content-Type: application/json'")
        return bytes(body)

    async def _answer(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        async def replay() -> Message:
            return {"type": "http.request", "body": body}

        async def cancel_on_disconnect() -> None:
            await receive()  # After the body, nothing else can come.
            leaving.reschedule(0)

        try:
            async with asyncio.timeout(None) as leaving:
                watcher = asyncio.create_task(cancel_on_disconnect())
                try:
                    await self._app(scope, replay, send)
                finally:
                    watcher.cancel()
        except TimeoutError:
            raise _ClientLeftError from None

    def _record(self, scope: Scope, visit: Visit) -> None:
        route = getattr(scope.get("route"), "path", "-")  # Not the path: a client chooses that.
        seconds, metrics = time.perf_counter() - visit.arrival, self._service.metrics
        metrics.requests.labels(route, visit.status).inc()
        if visit.sequences and visit.status == 200:
            metrics.duration.observe(seconds)
        if self._service.options.access_log and scope["path"] not in _PROBES:
            method = scope["method"]
            log.info("%s %s %s %d %.3f s", visit.request_id, method, route, visit.status, seconds)


def _bug(error: Exception, visit: Visit) -> ApiError:
    """The exception's message could quote a prompt, so only its type and place are logged."""
    stack = "".join(traceback.format_tb(error.__traceback__))
    log.error("%s failed with %s\n%s", visit.request_id, type(error).__name__, stack)
    return ApiError(500, f"internal error: see request {visit.request_id} in the server's log")
