"""A server's life: listen, load, serve, drain. The main thread supervises; another serves HTTP."""

import ipaddress
import logging
import resource
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING

from ramet.api.errors import RametError
from ramet.api.fairness import SERVING_DEFAULTS
from ramet.api.options import EngineOptions
from ramet.front.engine_process import EngineProcess
from ramet.front.garbage import hold_until_settled, settle_for_good
from ramet.server.options import ServerOptions

if TYPE_CHECKING:
    from ramet.server.service import Service

_BACKLOG = 4096
_POLL_SECONDS = 0.05
_LAST_WORDS_SECONDS = 2  # For clients to read the error that ended their request.

log = logging.getLogger("ramet.server")


def with_serving_defaults(options: EngineOptions) -> EngineOptions:
    return EngineOptions(**SERVING_DEFAULTS.given() | options.given())


def run_server(engine_options: EngineOptions, options: ServerOptions) -> None:
    """Returns after SIGTERM or SIGINT, and raises if the engine dies. For the main thread."""
    options.reranking(), options.read_chat_template()  # A bad one should fail before loading.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # Often 1,024 before.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with (
        suppress(KeyboardInterrupt),  # While loading, or a second one while draining.
        _listen(options) as listener,
        closing(EngineProcess(with_serving_defaults(engine_options))) as process,
    ):
        hold_until_settled()
        # These take seconds, which the engine's process uses to load.
        from ramet.server.backend import Backend
        from ramet.server.service import Service

        service = Service(options)
        with _serving_http(service, listener), closing(Backend(process, options)) as backend:
            settle_for_good()
            try:
                service.loaded = backend
                log.info("ready: serving %s", backend.served.name)
                while True:
                    backend.llm.check_open()
                    time.sleep(_POLL_SECONDS)
            except KeyboardInterrupt:
                _drain(service)


def _listen(options: ServerOptions) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(options.host, options.port)[0]
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        raise RametError(f"cannot listen on {options.host} port {options.port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
    host, port = listener.getsockname()[:2]
    log.info("listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)
    if options.api_key is None and not ipaddress.ip_address(host).is_loopback:
        log.warning("there is no --api-key: anyone who can reach this port can use the server")
    return listener


@contextmanager
def _serving_http(service: "Service", listener: socket.socket) -> Iterator[None]:
    import uvicorn

    from ramet.server.app import build_app
    from ramet.server.connection import Connection

    config = uvicorn.Config(
        build_app(service),
        loop="asyncio",  # uvloop accepts one connection a turn, and under load turns are long.
        http=Connection,
        ws="none",
        lifespan="off",
        backlog=_BACKLOG,
        timeout_keep_alive=service.options.timeout_keep_alive,
        timeout_graceful_shutdown=_LAST_WORDS_SECONDS,
        log_config=None,
        access_log=False,  # It would print paths and queries.
        proxy_headers=False,
        server_header=False,
    )
    config.load()
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="ramet-http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()


def _drain(service: "Service") -> None:
    service.draining = True
    timeout = service.options.drain_timeout
    log.info("draining %d requests for up to %g s", len(service.visits), timeout)
    deadline = time.monotonic() + timeout
    while service.visits and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        service.backend.llm.check_open()
    if service.visits:
        log.warning("ending %d unfinished requests", len(service.visits))
