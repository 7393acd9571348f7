"""uvicorn's HTTP/1.1, which as it stands reads headers without end and drops some bodies."""

import asyncio

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from ramet.protocol.errors import ApiError

MAX_HEADER_BYTES = 2**16


class Connection(HttpToolsProtocol):
    """Limits headers, and serves a request that offers an upgrade as if it had not.

    Until its headers are whole, a connection counts as idle.

    Java's client and `curl --http2` offer HTTP/2, and the parser then skips their bodies.
    """

    _header_bytes = 0
    _plain_head = b""  # Of the request that has just offered an upgrade, without the offer.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.timeout_keep_alive_task = self.loop.call_later(
            self.timeout_keep_alive, self.timeout_keep_alive_handler
        )

    def data_received(self, data: bytes | bytearray | memoryview) -> None:
        data = bytes(data)
        self._header_bytes += len(data)  # Until the parser shows that they were something else.
        try:
            while data:
                data = self._parse(data)
        except httptools.HttpParserError:
            self._refuse(400, "the request is not valid HTTP/1.1")
        else:
            if self._header_bytes > MAX_HEADER_BYTES:
                self._refuse(431, f"the headers are above the limit of {MAX_HEADER_BYTES} bytes")

    def on_headers_complete(self) -> None:
        self._unset_keepalive_if_required()
        self._header_bytes = 0
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        if self.parser.should_upgrade() and method != b"CONNECT":
            kept = b"".join(b"%b: %b\r\n" % pair for pair in self.headers if pair[0] != b"upgrade")
            self._plain_head = b"%b %b HTTP/%b\r\n%b\r\n" % (method, self.url, version, kept)
        else:
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self._plain_head:
            super().on_message_complete()

    def _parse(self, data: bytes) -> bytes:
        """Returns what has to be parsed again."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            head, self._plain_head = self._plain_head, b""
            self.parser = httptools.HttpRequestParser(self)
            return head and head + data[upgrade.args[0] :]
        return b""

    def _refuse(self, status: int, message: str) -> None:
        body = ApiError(status, message).to_json()
        headers = b"content-type: application/json\r\nconnection: close\r\ncontent-length: %d\r\n"
        self.transport.write(STATUS_LINE[status] + headers % len(body) + b"\r\n" + body)
        self.transport.close()
