"""The peer link's connections: those that others made, and one to each peer that it dials.

It turns fragments into messages for the `Link` and back, and keeps what that holds in memory within
the limits of `seats.py` and `quota.py`. It lasts as long as one broker, like the `Link`.
"""

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import zmq

from ....model.errors import NodeUnavailableError
from ....model.grants import Peer
from ....model.paging import NO_ITEMS
from ....transport.directory.keys import KeyPair
from ....transport.messages.client import Events, Publish, Status
from ....transport.messages.envelope import Body, UnreadableError, decode, encode
from ....transport.messages.peer import Batches
from ....transport.sockets import zeromq
from ....transport.sockets.descriptors import raise_limit
from ....transport.sockets.fragments import SIGN_OF_LIFE
from ..core import Link
from ..pipe.pipe import is_frame
from .dialler import Dialler
from .inflow import Inflow, Refused, peek
from .listener import Listener
from .outflow import Outflow
from .port import Port
from .seats import Seats

_FRAMES_PER_TURN = 256
_OWN_DESCRIPTORS, _DESCRIPTORS_PER_DIALLER = 64, 4
_LEAST_CALLERS = 48
_REASSURE_S = 1.0


def _is_page(body: Body) -> bool:
    """Whether refusing this answer saves room, and does no harm."""
    if isinstance(body, Events):
        return body.slices != NO_ITEMS
    return isinstance(body, Batches | Status)


@dataclass(slots=True)
class _Wire:
    key: str
    dialler: Dialler | None = None
    reassure_at: float = 0.0
    """When to tell a client that its request is still arriving."""


class Network:
    link: Link

    def __init__(self, keys: KeyPair, port: Port, poller: zmq.Poller) -> None:
        self._keys, self._port, self._poller = keys, port, poller
        self._numbers = itertools.count(1)
        self._wires: dict[int, _Wire] = {}
        self._diallers: dict[str, Dialler] = {}
        self._listener: Listener | None = None
        self._broken: set[int] = set()
        self._descriptors = raise_limit()
        self._seats = Seats(self._spare_descriptors())
        self._inflow = Inflow()
        self._outflow = Outflow(self._put, self._broken.add)

    def _spare_descriptors(self) -> int:
        own = _OWN_DESCRIPTORS + _DESCRIPTORS_PER_DIALLER * len(self._diallers)
        return max(self._descriptors - own, _LEAST_CALLERS)

    def problems(self) -> list[str]:
        return [*filter(None, [self._port.problem]), *self._seats.problems(time.monotonic())]

    def dial(self, peers: Sequence[Peer]) -> None:
        listed = set(peers)
        for name in [name for name, own in self._diallers.items() if own.peer not in listed]:
            self._end(self._diallers.pop(name), "it is no longer dialled")
        for peer in peers:
            if peer.address and peer.name not in self._diallers:
                ping_s = partial(self.link.ping_s, peer.name)
                self._diallers[peer.name] = Dialler(peer, self._keys, self._poller, ping_s)
        self._seats.descriptors = self._spare_descriptors()

    def redial(self, name: str) -> None:
        if dialler := self._diallers.get(name):
            dialler.urge(time.monotonic())

    def key_of(self, connection: int) -> str:
        return self._wires[connection].key

    def has_knock(self) -> bool:
        return self._listener is not None and self._listener.has_knock()

    def tend(self) -> float:
        """Does what no message prompts. Returns when to call again."""
        now = time.monotonic()
        for connection in self._outflow.flush(now):
            self._seats.heard(connection, now)
        for connection in list(self._broken):
            self._cut(connection, "it does not read what it is sent")
        for connection in self._seats.evict(now):
            self._cut(connection, "its connection was quiet, and the room was needed")
        self._port.advance(now)
        if self._port.socket and not self._listener:
            self._listener = Listener(
                self._port.socket, self._keys, self.link.admits, self._numbers, self._seats
            )
            for socket in self._listener.sockets:
                self._poller.register(socket, zmq.POLLIN)
        dial_at = (dialler.wake_at for dialler in self._diallers.values())
        return min(self._outflow.wake_at, self._port.wake_at, *dial_at)

    def shut_down(self) -> None:
        for dialler in self._diallers.values():
            dialler.hang_up(time.monotonic())
        if self._listener:
            self._listener.close()

    # Sending

    def send(self, connection: int, id: int, body: Body) -> int:
        self._add(connection, message := encode(id, body), _is_page(body), is_frame=False)
        return len(message)

    def put(self, connection: int, frame: bytes) -> None:
        self._add(connection, frame, is_page=False, is_frame=True)

    def _add(self, connection: int, data: bytes, is_page: bool, is_frame: bool) -> None:
        wire = self._wires.get(connection)
        if wire is None or connection in self._broken:
            return
        try:
            self._outflow.add(connection, wire.key, data, is_page, time.monotonic(), is_frame)
        except NodeUnavailableError:
            if is_page:
                raise
            self._broken.add(connection)

    def _put(self, connection: int, fragment: bytes) -> bool:
        if dialler := self._wires[connection].dialler:
            return dialler.socket is not None and zeromq.send(dialler.socket, fragment)
        return self._listener is not None and self._listener.send(connection, fragment)

    # Receiving

    def receive(self) -> None:
        if self._listener:
            for connection, key, fragment in self._listener.receive():
                if connection not in self._wires:
                    self._wires[connection] = _Wire(key)
                    self.link.opened(connection, key, dialled=False)
                self._deliver(connection, fragment)
            for connection in self._listener.take_ended():
                self._lose(connection, "the connection ended")
        for dialler in self._diallers.values():
            self._receive_dialled(dialler)

    def _receive_dialled(self, dialler: Dialler) -> None:
        if dialler.socket and dialler.connection is None and zeromq.is_connected(dialler.socket):
            dialler.established(number := next(self._numbers))
            self._wires[number] = _Wire(dialler.peer.key, dialler)
            self.link.opened(number, dialler.peer.key, dialled=True)
        for _ in range(_FRAMES_PER_TURN):
            if not (dialler.socket and dialler.connection and zeromq.is_readable(dialler.socket)):
                break
            frame = dialler.socket.recv()
            zeromq.skip_rest(dialler.socket)
            self._deliver(dialler.connection, frame)
            if dialler.connection and self.link.is_working(dialler.connection):
                dialler.worked()
        if reason := dialler.advance(time.monotonic()):
            self._end(dialler, reason)

    def _deliver(self, connection: int, fragment: bytes) -> None:
        self._seats.heard(connection, now := time.monotonic())
        self.link.heard(connection, len(fragment))
        if is_frame(fragment) and self.link.has_pipe(connection):
            self.link.frame_received(connection, fragment)
            return
        wire = self._wires[connection]
        if not self._inflow.is_midway(connection):
            wire.reassure_at = now + _REASSURE_S
            self._begin(connection, fragment, now)
        elif now >= wire.reassure_at and connection not in self.link.mesh.sessions:
            wire.reassure_at = now + _REASSURE_S
            self.put(connection, SIGN_OF_LIFE)
        message = self._inflow.add(connection, fragment, now)
        if isinstance(message, Refused):
            self.link.refused(connection, message.id, message.error)
        elif message is not None:
            try:
                envelope = decode(message)
            except UnreadableError as error:
                self.link.refused(connection, error.id, error)
            else:
                self.link.received(connection, envelope.id, envelope.body, len(message))

    def _begin(self, connection: int, first: bytes, now: float) -> None:
        key, (id, tag) = self._wires[connection].key, peek(first)
        try:
            self._seats.seat(connection, key, now)
        except NodeUnavailableError as error:
            self._inflow.refuse(connection, id, error)
        else:
            limit = self.link.size_limit(connection, tag == Publish.__struct_config__.tag)
            self._inflow.begin(connection, key, id, limit)

    # Ending

    def close(self, connection: int) -> None:
        self._broken.discard(connection)
        self._inflow.forget(connection)
        self._outflow.forget(connection)
        if wire := self._wires.pop(connection, None):
            if wire.dialler:
                wire.dialler.hang_up(time.monotonic())
            elif self._listener:
                self._listener.dismiss(connection)

    def _lose(self, connection: int, reason: str) -> None:
        self.close(connection)
        self.link.closed(connection, reason)

    def _cut(self, connection: int, reason: str) -> None:
        if self._listener:
            self._listener.cut(connection)
        self._lose(connection, reason)

    def _end(self, dialler: Dialler, reason: str) -> None:
        if dialler.connection:
            self._lose(dialler.connection, reason)
        else:
            dialler.hang_up(time.monotonic())
            self.link.unreachable(dialler.peer.name, reason)
