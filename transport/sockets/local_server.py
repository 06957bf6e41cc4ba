"""How the broker and the supervisor listen: on one socket for actors, and on one for clients.

The two take turns, and clients cannot use up the descriptors. So no crowd of clients keeps an
actor waiting, or keeps a restarted one out.
"""

import selectors
import time
from collections import deque
from collections.abc import Callable

from ...model.limits import MAX_LOCAL_CONNECTIONS
from ..directory.layout import NodeDirectory
from . import zeromq
from .descriptors import raise_limit
from .local_clients import LocalClients
from .targets import for_actors

_OWN_DESCRIPTORS = 64
_SHORTAGE_TICK_S = 0.02
_SHORTAGE_SHOWN_S = 5.0

Incoming = tuple[bytes, bytes | None]
"""A sender's address and its message. None says that the sender has gone."""


class LocalServer:
    def __init__(self, directory: NodeDirectory, name: str) -> None:
        """Binding replaces whatever sockets are there, so hold the lock first."""
        self._name = name
        self._selector = selectors.DefaultSelector()
        self._inbox: deque[Incoming] = deque()
        self._ready: deque[Callable[[], object]] = deque()
        self._make_room_at = 0.0
        self.most_clients = max(8, min(raise_limit() - _OWN_DESCRIPTORS, MAX_LOCAL_CONNECTIONS))
        self.actors = zeromq.serve_locally(directory, for_actors(name))
        self.watch(self.actors.fileno(), self._take_from_actors)
        with directory.endpoint(name) as endpoint:
            path = endpoint.removeprefix("ipc://")
            self._clients = LocalClients(
                path, self.most_clients, self._selector, self._inbox.append
            )

    def watch(self, fd: int, on_readable: Callable[[], object]) -> None:
        self._selector.register(fd, selectors.EVENT_READ, on_readable)

    def receive(self, timeout_s: float) -> Incoming | None:
        """None after `timeout_s`, or sooner if something else happened."""
        if not self._inbox:
            self._gather(timeout_s)
        return self._inbox.popleft() if self._inbox else None

    def has_input(self) -> bool:
        if not self._inbox:
            self._gather(0.0)
        return bool(self._inbox or self._ready)

    def send(self, address: bytes, message: bytes) -> None:
        if not self._clients.send(address, message):
            zeromq.send_to(self.actors, address, message)

    def room(self) -> int:
        return self._clients.room

    def problems(self) -> list[str]:
        if time.monotonic() - self._clients.full_at > _SHORTAGE_SHOWN_S:
            return []
        remedy = "Use fewer" if self.most_clients == MAX_LOCAL_CONNECTIONS else "Raise `ulimit -n`"
        return [
            f"the {self._name} is at its limit of {self.most_clients:,} local connections, "
            f"so clients take turns. {remedy}"
        ]

    def close(self) -> None:
        self._clients.close()
        self.actors.close()
        self._selector.close()

    def _gather(self, timeout_s: float) -> None:
        if self._clients.is_short:
            timeout_s = min(timeout_s, _SHORTAGE_TICK_S)
            if (now := time.monotonic()) >= self._make_room_at:
                self._make_room_at = now + _SHORTAGE_TICK_S
                self._clients.make_room(now)
        # libzmq's descriptor signals only a change, so its socket is asked before every wait.
        self._take_from_actors()
        if not self._ready:
            for key, _ in self._selector.select(0 if self._inbox else timeout_s):
                self._ready.append(key.data)
        if self._ready:
            self._ready.popleft()()

    def _take_from_actors(self) -> None:
        if zeromq.is_readable(self.actors) and (received := zeromq.receive_from(self.actors)):
            self._inbox.append(received)
