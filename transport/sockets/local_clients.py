"""The socket that local clients connect to. To them it is a ZeroMQ ROUTER.

Clients are many and can do anything, and libzmq's own ROUTER is not safe with that: it aborts the
process when descriptors run out, counts what it queues in messages and not in bytes, and never
says that a connection has ended.

Invariant: connections, and the bytes that they hold in either direction, stay within a limit. Room
is made by closing connections that are idle or stuck, which loses nothing, because a client
connects again and its retries are exact.
"""

import itertools
import socket
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from selectors import EVENT_READ, EVENT_WRITE, BaseSelector

from ...model.limits import KIB, MIB
from . import zmtp

_BUFFERED_BYTES = 64 * MIB
"""For requests that have arrived in part, and as much again for replies that are not yet read."""
_CHUNK_BYTES = 256 * KIB
_IDLE_S = 0.05
_STUCK_S = 2.0
_NO_SIGNAL = int(getattr(socket, "MSG_NOSIGNAL", 0))


@dataclass(slots=True, eq=False)
class _Client:
    address: bytes
    socket: socket.socket
    moved_at: float
    unframer: zmtp.Unframer = field(default_factory=zmtp.Unframer)
    unsent: deque[bytes] = field(default_factory=deque)
    sent: int = 0
    """How much of the first unsent message has gone."""
    granted: int = 0
    """What it was allowed to buffer of a large request."""
    events: int = 0


class LocalClients:
    def __init__(
        self,
        path: str,
        most: int,
        selector: BaseSelector,
        deliver: Callable[[tuple[bytes, bytes | None]], None],
    ) -> None:
        """`deliver` is given an address and each message from it, and last of all None."""
        self._most, self._selector, self._deliver = most, selector, deliver
        self._numbers = itertools.count(1)
        self._clients: dict[bytes, _Client] = {}
        self._idle: dict[_Client, None] = {}
        """Those that wait for no reply, the longest silent first."""
        self._queued: dict[_Client, None] = {}
        """Those that wait their turn to send a large request."""
        self._granted_bytes = self._unsent_bytes = 0
        self.full_at = float("-inf")
        """When a connection last found no free place."""
        Path(path).unlink(missing_ok=True)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(path)
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)
        self._is_accepting = False
        self._set_accepting(True)

    @property
    def room(self) -> int:
        """How many more bytes of replies may wait to be read."""
        return _BUFFERED_BYTES - self._unsent_bytes

    @property
    def is_short(self) -> bool:
        """While it is short of connections or memory, call `make_room` often."""
        return not self._is_accepting or bool(self._queued) or self.room <= 0

    def make_room(self, now: float) -> None:
        self._set_accepting(True)
        if self._queued or self.room <= 0:
            for client in list(self._clients.values()):
                if (client.granted or client.unsent) and now - client.moved_at > _STUCK_S:
                    self._close(client)

    def send(self, address: bytes, message: bytes) -> bool:
        """False if there is no such client."""
        client = self._clients.get(address)
        if client is None:
            return False
        client.unsent.append(data := zmtp.framed(message))
        self._unsent_bytes += len(data)
        if len(client.unsent) == 1:
            client.moved_at = time.monotonic()
            self._write(client)
        return True

    def close(self) -> None:
        for client in list(self._clients.values()):
            self._close(client)
        self._listener.close()

    # Connections

    def _set_accepting(self, accepting: bool) -> None:
        if accepting and not self._is_accepting:
            self._selector.register(self._listener, EVENT_READ, self._accept)
        elif self._is_accepting and not accepting:
            self._selector.unregister(self._listener)
        self._is_accepting = accepting

    def _accept(self) -> None:
        now = time.monotonic()
        if len(self._clients) >= self._most:
            self.full_at, oldest = now, next(iter(self._idle), None)
            if oldest is None or now - oldest.moved_at < _IDLE_S:
                self._set_accepting(False)
                return
            self._close(oldest)
        try:
            connection, _ = self._listener.accept()
        except BlockingIOError:
            return
        except OSError:  # The machine as a whole can run out of descriptors too.
            self.full_at = now
            self._set_accepting(False)
            return
        connection.setblocking(False)
        with suppress(OSError):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 * _CHUNK_BYTES)
            connection.send(zmtp.ROUTER_HANDSHAKE, _NO_SIGNAL)
        client = _Client(b"client %d" % next(self._numbers), connection, now)
        self._clients[client.address], self._idle[client] = client, None
        self._watch(client, EVENT_READ)

    def _watch(self, client: _Client, events: int) -> None:
        if events != client.events:
            if client.events:
                self._selector.unregister(client.socket)
            if events:
                self._selector.register(client.socket, events, partial(self._serve, client))
            client.events = events

    def _serve(self, client: _Client) -> None:
        # One that does not read its replies is not listened to, so they cannot pile up.
        if client.events == EVENT_READ:
            self._read(client)
        elif client.events == EVENT_WRITE:
            self._write(client)

    def _close(self, client: _Client) -> None:
        self._watch(client, 0)
        client.socket.close()
        del self._clients[client.address]
        self._idle.pop(client, None)
        self._queued.pop(client, None)
        self._unsent_bytes -= sum(map(len, client.unsent))
        client.unsent.clear()
        self._release(client)
        self._deliver((client.address, None))

    # Bytes

    def _read(self, client: _Client) -> None:
        try:
            data = client.socket.recv(_CHUNK_BYTES)
            messages = client.unframer.add(data) if data else None
        except BlockingIOError:
            return
        except (OSError, ValueError):
            messages = None
        if messages is None:
            self._close(client)
            return
        client.moved_at = time.monotonic()
        self._idle.pop(client, None)
        for message in messages:
            self._deliver((client.address, message))
        if not messages:
            self._idle[client] = None
        elif client.granted:
            self._release(client)
        if client.unframer.awaited > _CHUNK_BYTES and not client.granted:
            self._idle.pop(client, None)
            self._queued[client] = None
            self._grant()
            self._resume(client)

    def _release(self, client: _Client) -> None:
        self._granted_bytes, client.granted = self._granted_bytes - client.granted, 0
        self._grant()

    def _grant(self) -> None:
        while client := next(iter(self._queued), None):
            size = client.unframer.awaited
            if self._granted_bytes and self._granted_bytes + size > _BUFFERED_BYTES:
                return
            del self._queued[client]
            self._granted_bytes += size
            client.granted, client.moved_at = size, time.monotonic()
            self._resume(client)

    def _write(self, client: _Client) -> None:
        data = client.unsent[0]
        try:
            sent = client.socket.send(memoryview(data)[client.sent :], _NO_SIGNAL)
        except BlockingIOError:
            sent = 0
        except OSError:
            self._close(client)
            return
        client.sent += sent
        if client.sent == len(data):
            self._unsent_bytes -= len(client.unsent.popleft())
            client.sent = 0
        if sent:
            client.moved_at = time.monotonic()
            self._idle.pop(client, None)
        self._idle[client] = None
        self._resume(client)

    def _resume(self, client: _Client) -> None:
        reading = 0 if client in self._queued else EVENT_READ
        self._watch(client, EVENT_WRITE if client.unsent else reading)
