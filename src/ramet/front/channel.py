"""Messages between a process and its child, over a socket pair that nobody else can reach."""

import pickle
import select
import socket
import struct
from contextlib import suppress
from typing import Any

_LENGTH = struct.Struct("Q")
_READ_BYTES = 1 << 20


class Channel:
    """One thread may write while another reads. Unlike a pipe's, neither call has to block."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._readable = select.poll()
        self._readable.register(connection, select.POLLIN)
        self._scratch = memoryview(bytearray(_READ_BYTES))
        self._unread = bytearray()
        self._unsent = bytearray()

    def put(self, message: Any) -> None:
        """Queues a message for `flush`."""
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self._unsent += _LENGTH.pack(len(data))
        self._unsent += data

    def flush(self, wait: bool) -> None:
        """Sends what is queued, or without `wait` as much as the socket has room for."""
        with suppress(BlockingIOError):
            while self._unsent:
                sent = self._socket.send(self._unsent, 0 if wait else socket.MSG_DONTWAIT)
                del self._unsent[:sent]

    def take(self, timeout: float | None) -> list[Any]:
        """The messages that have arrived, waiting up to `timeout` seconds for the first.

        Raises `ConnectionError` once the other end has gone.
        """
        messages: list[Any] = []
        while not messages and self._readable.poll(None if timeout is None else timeout * 1000):
            if not (count := self._socket.recv_into(self._scratch)):
                raise ConnectionError("the other process has gone")
            self._unread += self._scratch[:count]
            while len(self._unread) >= _LENGTH.size:
                end = _LENGTH.size + _LENGTH.unpack_from(self._unread)[0]
                if len(self._unread) < end:
                    break
                messages.append(pickle.loads(self._unread[_LENGTH.size : end]))
                del self._unread[:end]
        return messages

    def close(self) -> None:
        self._socket.close()
