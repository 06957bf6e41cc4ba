"""A blocking client's connection to a local node, in ZeroMQ's wire protocol but without libzmq.

libzmq passes every message through an I/O thread, in each direction. For a caller that only waits
for its reply, that is two more threads to wake and twice the processor time. To the node's ROUTER
this is an ordinary DEALER: ZMTP 3.0 with the NULL mechanism, and one frame to a message.
"""

import os
import select
import socket
import struct
import time
from typing import Self

from ...model.errors import NodeUnavailableError
from ...model.limits import KIB, MAX_MESSAGE_BYTES
from ..messages.envelope import Body, UnreadableError, decode
from .targets import LOCAL_DIAL_S, TICK_S, ConnectionLostError, Local

_LONG, _COMMAND = 2, 4
_SHORT_HEADER, _LONG_HEADER = struct.Struct(">BB"), struct.Struct(">BQ")
_GREETING = (b"\xff" + bytes(8) + b"\x7f\x03\x00NULL").ljust(64, b"\0")
_READY = b"\x05READY\x0bSocket-Type\0\0\0\x06DEALER"

_CHUNK_BYTES = 16 * KIB
_NO_SIGNAL = int(getattr(socket, "MSG_NOSIGNAL", 0))
_TICK_TIMEVAL = struct.pack("ll", *divmod(int(TICK_S * 1e6), 10**6))


class DirectConnection:
    """Behaves as a `Connection` does. Used by one thread at a time, and never reconnects.

    The socket blocks, so that a whole message crosses in one call with the GIL released, and the
    kernel ends a call that stalls for a tick. But a call that has moved nothing is started over by
    every signal, and under gevent has no timeout, so each first waits until it can move a byte.
    """

    fragment_at = float("-inf")

    def __init__(self, target: Local) -> None:
        self._target = target
        self.pid = os.getpid()
        self._received = b""
        self._unsent = memoryview(b"")
        self._poller = select.poll()
        try:
            self._socket = socket.socket(socket.AF_UNIX)
        except OSError as error:
            raise NodeUnavailableError(f"no socket can be opened: {error.strerror}.") from None
        self._socket.setblocking(True)
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self._socket.setsockopt(socket.SOL_SOCKET, option, _TICK_TIMEVAL)

    def dial(self, deadline: float = float("inf")) -> Self:
        """Waits for the node's half of the handshake, so no request goes to one that is stopped."""
        deadline = min(deadline, time.monotonic() + LOCAL_DIAL_S)
        try:
            with self._target.directory.endpoint(self._target.name) as endpoint:
                self._socket.connect(endpoint.removeprefix("ipc://"))
            ready = _SHORT_HEADER.pack(_COMMAND, len(_READY)) + _READY
            self._socket.sendall(_GREETING + ready, _NO_SIGNAL)
            while self._take(len(_GREETING)) is None:
                _check(deadline)
            while self._next_frame() is None:
                _check(deadline)
        except (OSError, ConnectionLostError):
            self.close()
            raise self._target.unreachable() from None
        return self

    def send(self, frame: bytes) -> bool:
        """False means that the node certainly did not get the whole message.

        The last request was answered, so the socket has room for the start of this one. What the
        node does not take within a tick is sent while waiting for the reply.
        """
        self._unsent = memoryview(_LONG_HEADER.pack(_LONG, len(frame)) + frame)
        return self._send_more()

    def reply_to(self, id: int) -> Body | None:
        """Waits for one tick."""
        if self._unsent:
            if self._becomes(select.POLLOUT) and not self._send_more():
                raise ConnectionLostError
            return None
        if (frame := self._next_frame()) is None:
            return None
        try:
            envelope = decode(frame)
        except UnreadableError:
            raise ConnectionLostError from None
        return envelope.body if envelope.id == id else None

    def _send_more(self) -> bool:
        try:
            sent = self._socket.send(self._unsent, _NO_SIGNAL)
        except OSError:
            return False
        self._unsent = self._unsent[sent:] or memoryview(b"")  # An empty view would keep the frame.
        return True

    def _becomes(self, ready: int) -> bool:
        self._poller.register(self._socket, ready)
        return bool(self._poller.poll(TICK_S * 1000))

    def _next_frame(self) -> bytes | None:
        if not self._fill(1):
            return None
        header = _LONG_HEADER if self._received[0] & _LONG else _SHORT_HEADER
        if not self._fill(header.size):
            return None
        _, size = header.unpack_from(self._received)
        if size > MAX_MESSAGE_BYTES:
            raise ConnectionLostError
        return self._take(size, skip=header.size)

    def _take(self, size: int, skip: int = 0) -> bytes | None:
        if not self._fill(end := skip + size):
            return None
        taken, self._received = self._received[skip:end], self._received[end:]
        return taken

    def _fill(self, size: int) -> bool:
        """False if a tick passed in silence before `size` bytes were at hand."""
        try:
            while (missing := size - len(self._received)) > 0:
                if not self._becomes(select.POLLIN):
                    return False
                if missing > _CHUNK_BYTES:
                    more = self._socket.recv(missing, socket.MSG_WAITALL)
                else:
                    more = self._socket.recv(_CHUNK_BYTES)
                if not more:
                    raise ConnectionLostError
                self._received += more
        except ConnectionError:
            raise ConnectionLostError from None
        return True

    def is_fresh(self) -> bool:
        return True

    def close(self) -> None:
        self._socket.close()


def _check(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise TimeoutError
