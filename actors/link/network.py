"""The peer link's sockets: one that listens, and one for each peer that it dials."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import zmq

from ...model.errors import InvalidConfigError
from ...model.grants import Peer
from ...transport.directory.keys import KeyPair
from ...transport.messages.envelope import Body, UnreadableError, decode, encode
from ...transport.messages.peer import Notice
from ...transport.sockets import fragments, zeromq
from ...transport.sockets.gate import Gate
from .core import Link
from .dialler import Dialler, resolve

_FRAMES_PER_TURN = 256


@dataclass(slots=True)
class _Wire:
    dialler: Dialler | None = None
    caller: tuple[bytes, str] | None = None
    """The routing id and the key. The caller chooses the id, so it is no identity by itself."""
    joiner: fragments.Joiner = field(default_factory=fragments.Joiner)


class Network:
    link: Link

    def __init__(self, keys: KeyPair, listen: str | None, poller: zmq.Poller) -> None:
        self._keys, self._poller = keys, poller
        self._numbers = itertools.count(1)
        self._wires: dict[int, _Wire] = {}
        self._callers: dict[tuple[bytes, str], int] = {}
        self._diallers: dict[Peer, Dialler] = {}
        self._broken: set[int] = set()
        self._listener: zeromq.Socket | None = None
        self.address = self._listen(listen) if listen else None

    def _listen(self, listen: str) -> str:
        self._gate = Gate(lambda key, host: self.link.admits(key, host))
        self._listener = zeromq.network_router(self._keys)
        self._watch = zeromq.Watch(self._listener)
        try:
            address = resolve(listen)[0]
            self._listener.ipv6 = address.startswith("[")
            self._listener.bind(f"tcp://{address}")
        except (OSError, zmq.ZMQError) as error:
            cause = str(error.strerror).split(" (addr")[0]
            raise InvalidConfigError(
                f"listen: cannot listen on {listen}: {cause}. Choose another address or port."
            ) from None
        for socket in (self._gate.socket, self._listener, self._watch.socket):
            self._poller.register(socket, zmq.POLLIN)
        return self._listener.getsockopt_string(zmq.LAST_ENDPOINT).removeprefix("tcp://")

    def dial(self, peers: Sequence[Peer]) -> None:
        for peer in self._diallers.keys() - set(peers):
            self._end(self._diallers.pop(peer), "it is no longer dialled")
        for peer in peers:
            if peer.address and peer not in self._diallers:
                self._diallers[peer] = Dialler(peer, self._keys, self._poller)

    def send(self, connection: int, id: int, body: Body) -> None:
        wire = self._wires.get(connection)
        if wire is None or connection in self._broken:
            return
        for fragment in fragments.split(encode(id, body)):
            if wire.dialler and wire.dialler.socket:
                sent = zeromq.send(wire.dialler.socket, fragment)
            else:
                assert self._listener and wire.caller
                sent = zeromq.send_to(self._listener, wire.caller[0], fragment)
            if not sent:
                self._broken.add(connection)
                return

    def close(self, connection: int) -> None:
        self._broken.discard(connection)
        if wire := self._wires.pop(connection, None):
            if wire.dialler:
                wire.dialler.hang_up(time.monotonic())
            elif wire.caller:
                del self._callers[wire.caller]

    def forget_all(self) -> None:
        for connection in list(self._wires):
            self.close(connection)

    def has_knock(self) -> bool:
        """Whether a key is waiting to be admitted."""
        return self._listener is not None and zeromq.is_readable(self._gate.socket)

    def receive(self) -> None:
        if self._listener:
            self._gate.answer()
            if self._watch.ending():
                self.link.probe()
            self._receive_callers(self._listener)
        for dialler in self._diallers.values():
            self._receive_dialled(dialler)

    def tend(self) -> float:
        """Reports connections that could not be sent on. Returns when a dialler needs a turn."""
        for connection in list(self._broken):
            self.close(connection)
            self.link.closed(connection, "the connection ended")
        return min((dialler.wake_at for dialler in self._diallers.values()), default=float("inf"))

    def _receive_callers(self, listener: zeromq.Socket) -> None:
        for _ in range(_FRAMES_PER_TURN):
            if not zeromq.is_readable(listener):
                return
            address, frame = listener.recv(), listener.recv(copy=False)
            zeromq.skip_rest(listener)
            caller = address, str(frame.get("User-Id"))
            if caller not in self._callers:
                number = self._callers[caller] = next(self._numbers)
                self._wires[number] = _Wire(caller=caller)
                self.link.opened(number, caller[1], dialled=False)
            self._deliver(self._callers[caller], frame.bytes)

    def _receive_dialled(self, dialler: Dialler) -> None:
        if dialler.socket and dialler.connection is None and zeromq.is_connected(dialler.socket):
            dialler.established(number := next(self._numbers))
            self._wires[number] = _Wire(dialler)
            self.link.opened(number, dialler.peer.key, dialled=True)
        for _ in range(_FRAMES_PER_TURN):
            if not (dialler.socket and dialler.connection and zeromq.is_readable(dialler.socket)):
                break
            frame = dialler.socket.recv()
            zeromq.skip_rest(dialler.socket)
            if isinstance(self._deliver(dialler.connection, frame), Notice):
                dialler.worked()
        if reason := dialler.advance(time.monotonic()):
            self._end(dialler, reason)

    def _end(self, dialler: Dialler, reason: str) -> None:
        if connection := dialler.connection:
            self.close(connection)
            self.link.closed(connection, reason)
        else:
            dialler.hang_up(time.monotonic())
            self.link.unreachable(dialler.peer.name, reason)

    def _deliver(self, connection: int, fragment: bytes) -> Body | None:
        self.link.heard(connection)
        try:
            message = self._wires[connection].joiner.add(fragment)
            if message is None:
                return None
            envelope = decode(message)
        except UnreadableError as error:
            self.link.unreadable(connection, error)
            return None
        self.link.received(connection, envelope.id, envelope.body)
        return envelope.body
