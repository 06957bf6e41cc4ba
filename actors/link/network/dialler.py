"""Keeps one outgoing connection to a peer: it dials, and dials again when that ends."""

from concurrent.futures import Future

import zmq

from ....model.grants import Peer
from ....transport.directory.keys import KeyPair, format_key, parse_key
from ....transport.sockets import zeromq
from ....transport.sockets.addresses import start_resolving
from ....transport.sockets.targets import DIAL_TICK_S

_CONNECT_MS = 3000
_HANDSHAKE_S = 10.0
_FIRST_PAUSE_S, _EAGER_PAUSE_S, _PATIENT_PAUSE_S = 0.05, 0.5, 5.0
_EAGER_ATTEMPTS = 120


class Dialler:
    def __init__(self, peer: Peer, keys: KeyPair, poller: zmq.Poller) -> None:
        self.peer = peer
        self._address = str(peer.address)
        self._keys, self._poller = keys, poller
        self.socket: zeromq.Socket | None = None
        self.connection: int | None = None
        """Set by the shell once the handshake is done."""
        self.wake_at = 0.0
        self._watch: zeromq.Watch | None = None
        self._resolving: Future[list[str]] | None = None
        self._failures = 0

    def advance(self, now: float) -> str | None:
        """Moves on as far as it can without waiting. Returns why the attempt ended, if it did."""
        if self.socket and self._watch:
            ending = self._watch.ending()
            if ending is None and (self.connection is not None or now < self.wake_at):
                return None
            key = format_key(self._keys.public)
            return zeromq.explain_ending(ending or "unreachable", self._address, key, "peer")
        if now < self.wake_at:
            return None
        if self._resolving is None:
            self._resolving = start_resolving(self._address)
        if not self._resolving.done():
            self.wake_at = now + DIAL_TICK_S
            return None
        resolved, self._resolving = self._resolving, None
        try:
            addresses = resolved.result()
        except OSError as error:
            return f"{self._address} cannot be resolved: {error.strerror}"
        try:
            self._dial(addresses[self._failures % len(addresses)], now)
        except zmq.ZMQError as error:
            return f"{self._address} cannot be dialled: {error}"
        return None

    def _dial(self, address: str, now: float) -> None:
        self.socket = zeromq.network_dealer(self._keys, parse_key(self.peer.key))
        self.socket.connect_timeout = _CONNECT_MS
        self.socket.hwm = zeromq.LINK_FRAMES
        self._poller.register(self.socket, zmq.POLLOUT)
        self._watch = zeromq.Watch(self.socket)
        self._poller.register(self._watch.socket, zmq.POLLIN)
        self.socket.connect(f"tcp://{address}")
        self.wake_at = now + _HANDSHAKE_S

    def established(self, connection: int) -> None:
        self.connection, self.wake_at = connection, float("inf")
        self._poller.modify(self.socket, zmq.POLLIN)

    def worked(self) -> None:
        self._failures = 0

    def hang_up(self, now: float) -> None:
        if self._watch:
            self._poller.unregister(self._watch.socket)
            self._watch.close()
        if self.socket:
            self._poller.unregister(self.socket)
            self.socket.close(linger=100)
        self.socket = self._watch = self.connection = None
        self._failures += 1
        eager_s = min(_FIRST_PAUSE_S * self._failures, _EAGER_PAUSE_S)
        self.wake_at = now + (eager_s if self._failures < _EAGER_ATTEMPTS else _PATIENT_PAUSE_S)
