"""A client's connection to a local node, in ZeroMQ's wire protocol but without libzmq.

libzmq passes every message through an I/O thread, in each direction. For a caller that only waits
for its reply, that is two more threads to wake and twice the processor time. It also takes several
descriptors, where this takes one. To a node of any release this is an ordinary DEALER.
"""

import errno
import os
import select
import socket
import time
from collections import deque
from collections.abc import Iterator
from typing import Self

from ...model.limits import KIB, MIB
from ..messages.envelope import Body, Envelope, UnreadableError, decode
from . import zmtp
from .targets import LOCAL_DIAL_S, TICK_S, ConnectionLostError, Local, cannot_open

_LEAST_READ_BYTES, _MOST_READ_BYTES = 16 * KIB, MIB
_SEND_BUFFER_BYTES = 2 * MIB
"""Room for a publisher's whole batch: after each part, its thread would wait for the GIL."""
_NO_SIGNAL = int(getattr(socket, "MSG_NOSIGNAL", 0))


class DirectConnection:
    """Behaves as a `Connection` does. Used by one thread at a time, and never reconnects.

    The socket never blocks. Only `dial` and `reply_to` wait, in `poll`, whose timeout outlasts
    signals and which gevent can step into. An event loop waits for `fileno` instead.
    """

    next_fragment_by = float("-inf")

    def __init__(self, target: Local) -> None:
        self._target = target
        self.pid = os.getpid()
        self._unframer = zmtp.Unframer()
        self._received: deque[bytes] = deque()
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
            self._socket.sendall(zmtp.DEALER_HANDSHAKE, _NO_SIGNAL)
            while not self._unframer.is_ready:
                if not self._read():
                    if time.monotonic() > deadline:
                        raise TimeoutError
                    yield
        except (OSError, ConnectionLostError) as error:
            if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
                raise cannot_open(error) from None
            raise self._target.unreachable() from None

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
        self._unsent = memoryview(b"".join((self._unsent, zmtp.header(frame), frame)))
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
        size = min(self._unframer.awaited + _LEAST_READ_BYTES, _MOST_READ_BYTES)
        try:
            if more := self._socket.recv(size):
                self._received += self._unframer.add(more)
                return True
        except BlockingIOError:
            return False
        except (ConnectionError, ValueError):
            pass
        raise ConnectionLostError

    def _next_message(self) -> Envelope | None:
        try:
            return decode(self._received.popleft()) if self._received else None
        except UnreadableError:
            raise ConnectionLostError from None

    def is_fresh(self) -> bool:
        return True

    def close(self) -> None:
        self._socket.close()
