"""A client's connection to a local node, in ZeroMQ's wire protocol but without libzmq.

libzmq passes every message through an I/O thread, in each direction. For a caller that only waits
for its reply, that is two more threads to wake and twice the processor time. It also takes several
descriptors, where this takes one. To the node's ROUTER this is an ordinary DEALER: ZMTP 3.0 with
the NULL mechanism, and one frame to a message.
"""

import errno
import os
import select
import socket
import struct
import time
from collections.abc import Iterator
from typing import Self

from ...model.limits import KIB, MAX_MESSAGE_BYTES, MIB
from ..messages.envelope import Body, Envelope, UnreadableError, decode
from .targets import LOCAL_DIAL_S, TICK_S, ConnectionLostError, Local, cannot_open

_LONG, _COMMAND = 2, 4
_SHORT_HEADER, _LONG_HEADER = struct.Struct(">BB"), struct.Struct(">BQ")
_GREETING = (b"\xff" + bytes(8) + b"\x7f\x03\x00NULL").ljust(64, b"\0")
_READY = b"\x05READY\x0bSocket-Type\0\0\0\x06DEALER"

_LEAST_READ_BYTES, _MOST_READ_BYTES = 16 * KIB, MIB
_SEND_BUFFER_BYTES = 2 * MIB
"""Room for a publisher's whole batch: after each part, its thread would wait for the GIL."""
_NO_SIGNAL = int(getattr(socket, "MSG_NOSIGNAL", 0))


class DirectConnection:
    """Behaves as a `Connection` does. Used by one thread at a time, and never reconnects.

    The socket never blocks. Only `dial` and `reply_to` wait, in `poll`, whose timeout outlasts
    signals and which gevent can step into. An event loop waits for `fileno` instead.
    """

    fragment_at = float("-inf")

    def __init__(self, target: Local) -> None:
        self._target = target
        self.pid = os.getpid()
        self._received = bytearray()
        self._missing = 0
        """How much of the frame that is arriving is still to come."""
        self._unsent = memoryview(b"")
        self._poller = select.poll()
        try:
            self._socket = socket.socket(socket.AF_UNIX)
        except OSError as error:
            raise cannot_open(error) from None
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)

    def fileno(self) -> int:
        return self._socket.fileno()

    def dialling(self, deadline: float) -> Iterator[None]:
        """Waits for the node's half of the handshake, so no request goes to one that is stopped."""
        deadline = min(deadline, time.monotonic() + LOCAL_DIAL_S)
        try:
            with self._target.directory.endpoint(self._target.name) as endpoint:
                self._socket.connect(endpoint.removeprefix("ipc://"))
            ready = _SHORT_HEADER.pack(_COMMAND, len(_READY)) + _READY
            self._socket.sendall(_GREETING + ready, _NO_SIGNAL)
            while self._take(len(_GREETING)) is None:
                yield from self._reading(deadline)
            while self._next_frame() is None:
                yield from self._reading(deadline)
        except (OSError, ConnectionLostError) as error:
            if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
                raise cannot_open(error) from None
            raise self._target.unreachable() from None

    def _reading(self, deadline: float) -> Iterator[None]:
        while not self._read():
            if time.monotonic() > deadline:
                raise TimeoutError
            yield

    def dial(self, deadline: float = float("inf")) -> Self:
        try:
            for _ in self.dialling(deadline):
                self._wait()
        except BaseException:
            self.close()
            raise
        return self

    @property
    def is_sending(self) -> bool:
        return bool(self._unsent)

    def send(self, frame: bytes) -> bool:
        """False means that the node certainly did not get the whole message.

        What the socket has no room for is sent while waiting for the reply.
        """
        header = _LONG_HEADER.pack(_LONG, len(frame))
        self._unsent = memoryview(b"".join((self._unsent, header, frame)))
        return self._write()

    def reply_to(self, id: int) -> Body | None:
        """None if a tick passes in silence, or the reply is to another request."""
        while (envelope := self._next_message()) is None:
            if not self._wait():
                return None
            self._move()
        return envelope.body if envelope.id == id else None

    def arrivals(self) -> Iterator[Envelope]:
        """The messages that have come by now. It never waits."""
        self._move()
        return iter(self._next_message, None)

    def _wait(self) -> bool:
        self._poller.register(self._socket, select.POLLIN | (select.POLLOUT if self._unsent else 0))
        return bool(self._poller.poll(TICK_S * 1000))

    def _move(self) -> None:
        if not self._read() and self._unsent and not self._write():
            raise ConnectionLostError

    def _write(self) -> bool:
        """False if the connection has ended."""
        try:
            sent = self._socket.send(self._unsent, _NO_SIGNAL)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        self._unsent = self._unsent[sent:] or memoryview(b"")  # An empty view would keep the frame.
        return True

    def _read(self) -> bool:
        """False if nothing has come."""
        try:
            more = self._socket.recv(min(self._missing + _LEAST_READ_BYTES, _MOST_READ_BYTES))
        except BlockingIOError:
            return False
        except ConnectionError:
            more = b""
        if not more:
            raise ConnectionLostError
        self._received += more
        return True

    def _next_message(self) -> Envelope | None:
        try:
            return None if (frame := self._next_frame()) is None else decode(frame)
        except UnreadableError:
            raise ConnectionLostError from None

    def _next_frame(self) -> bytes | None:
        if not self._received:
            return None
        header = _LONG_HEADER if self._received[0] & _LONG else _SHORT_HEADER
        if len(self._received) < header.size:
            return None
        _, size = header.unpack_from(self._received)
        if size > MAX_MESSAGE_BYTES:
            raise ConnectionLostError
        return self._take(size, skip=header.size)

    def _take(self, size: int, skip: int = 0) -> bytes | None:
        end = skip + size
        self._missing = max(0, end - len(self._received))
        if self._missing:
            return None
        taken = memoryview(self._received)[skip:end].tobytes()
        del self._received[:end]
        return taken

    def is_fresh(self) -> bool:
        return True

    def close(self) -> None:
        self._socket.close()
