"""HTTP itself: requests without end, and offers of another protocol."""

import http.client
import json
import socket
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest

from ramet.server.connection import MAX_HEADER_BYTES
from support.servers import Server

OFFER = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}


@pytest.mark.parametrize(
    ("sent", "status"),
    [(b"GET /health HTTP/1.1\r\nA: ".ljust(MAX_HEADER_BYTES + 1, b"a"), 431), (b"PRI *\0", 400)],
    ids=["endless", "malformed"],
)
def test_bad_headers_are_refused_before_they_end(server, sent, status):
    url = urlsplit(server.url)
    with socket.create_connection((url.hostname, url.port), timeout=120) as connection:
        connection.sendall(sent)
        with http.client.HTTPResponse(connection) as reply:
            reply.begin()
            assert (reply.status, "message" in json.load(reply)["error"]) == (status, True)


def test_a_request_that_is_never_finished_loses_its_connection(chat_folder, tmp_path):
    flags = "--body-timeout", 0.2, "--timeout-keep-alive", 1
    head = b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\n"
    head += b"Content-Type: application/json\r\nContent-Length: 9\r\n"
    with Server(chat_folder, tmp_path / "log", *flags) as server, ExitStack() as stack:
        url, replies = urlsplit(server.wait_ready().url), []
        for sent in (b"", head, head + b"\r\n{"):
            connection = stack.enter_context(
                socket.create_connection((url.hostname, url.port), 120)
            )
            connection.sendall(sent)
            replies.append(stack.enter_context(connection.makefile("rb")))
        silent, in_headers, in_body = (reply.read() for reply in replies)
    assert silent == in_headers == b""
    assert in_body.startswith(b"HTTP/1.1 408") and b"body_timeout" in in_body


def test_an_offer_to_upgrade_is_ignored_and_its_body_is_read(server):
    body = json.dumps({"prompt": "Hello"}).encode() + b" " * 2 * MAX_HEADER_BYTES
    headers = OFFER | {"Content-Type": "application/json"}
    for content in (body, iter([body]), body):  # On one connection, and once in chunks.
        assert server.http.post("/tokenize", content=content, headers=headers).json()["count"] == 1
    assert server.http.get("/v1/models", headers=OFFER).status_code == 200
