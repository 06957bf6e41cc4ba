"""Keeps one outgoing connection to a peer: it dials, and dials again when that ends."""

import random
from collections.abc import Callable
from concurrent.futures import Future

import zmq

from ....model.grants import Peer
from ....transport.directory.keys import KeyPair, format_key, parse_key
from ....transport.sockets import zeromq
from ....transport.sockets.addresses import start_probing, start_resolving
from ....transport.sockets.targets import DIAL_TICK_S
from ..redial import Redial

_CONNECT_MS = 3000
_FAILURES_PER_PROBE = 8


class Dialler:
    def __init__(
        self, peer: Peer, keys: KeyPair, poller: zmq.Poller, ping_s: Callable[[], float]
    ) -> None:
        self.peer = peer
        self._address = str(peer.address)
        self._keys, self._poller, self._ping_s = keys, poller, ping_s
        self.socket: zeromq.Socket | None = None
        self.connection: int | None = None
        """Set by the shell once the handshake is done."""
        self.wake_at = 0.0
        self._watch: zeromq.Watch | None = None
        self._resolving: Future[list[str]] | None = None
        self._probe: Future[bool] | None = None
        self._redial = Redial(random.random)

    def advance(self, now: float) -> str | None:
        """Moves on as far as it can without waiting. Returns why the attempt ended, if it did."""
        if self.socket and self._watch:
            ending = self._watch.ending()
            if ending is None and (self.connection is not None or now < self.wake_at):
                return None
            return self._explain(ending or "unreachable")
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
            self._dial(addresses[self._redial.failures % len(addresses)], now)
        except zmq.ZMQError as error:
            return f"{self._address} cannot be dialled: {error}"
        return None

    def _explain(self, ending: str) -> str:
        if ending == "handshake":
            probe = self._probe
            if probe is None or (probe.done() and self._redial.failures % _FAILURES_PER_PROBE == 0):
                self._probe = start_probing(self._address)
            if probe is None or not probe.done():
                ending = "disconnected"
            elif not probe.result():
                ending = "no node"
        return zeromq.explain_ending(ending, self._address, format_key(self._keys.public), "peer")

    def _dial(self, address: str, now: float) -> None:
        self.socket = zeromq.network_dealer(self._keys, parse_key(self.peer.key))
        self.socket.connect_timeout = _CONNECT_MS * min(1 + self._redial.failures // 4, 3)
        self.socket.hwm = zeromq.LINK_FRAMES
        self._poller.register(self.socket, zmq.POLLOUT)
        self._watch = zeromq.Watch(self.socket)
        self._poller.register(self._watch.socket, zmq.POLLIN)
        self.socket.connect(f"tcp://{address}")
        self.wake_at = now + zeromq.HANDSHAKE_S

    def established(self, connection: int) -> None:
        self.connection, self.wake_at = connection, float("inf")
        self._poller.modify(self.socket, zmq.POLLIN)

    def worked(self) -> None:
        self._probe = None
        self._redial.worked()

    def urge(self, now: float) -> None:
        self._redial.urge(now)
        if self.socket is None:
            self.wake_at = min(self.wake_at, self._redial.at)

    def hang_up(self, now: float) -> None:
        if self._watch:
            self._poller.unregister(self._watch.socket)
            self._watch.close()
        if self.socket:
            self._poller.unregister(self.socket)
            self.socket.close(linger=100)
        self.socket = self._watch = self.connection = None
        self._redial.failed(self._ping_s(), now)
        self.wake_at = self._redial.at
