"""Decides which keys may complete a handshake with the listening socket."""

from collections.abc import Callable

import zmq

from ..directory.keys import format_key
from .zeromq import context, is_readable

_ENDPOINT = "inproc://zeromq.zap.01"
_KNOCKS_PER_TURN = 256


class Gate:
    """ZeroMQ's authentication handler. Create it before the socket that it guards is bound."""

    def __init__(self, admit: Callable[[str, str], str | None]) -> None:
        """`admit` is given a key, and the host that it came from. It returns None to refuse, or
        else the `User-Id` that every frame on that connection will have."""
        self._admit = admit
        self.socket = context().socket(zmq.REP)
        self.socket.linger = 0
        self.socket.bind(_ENDPOINT)

    def answer(self) -> None:
        for _turn in range(_KNOCKS_PER_TURN):
            if not is_readable(self.socket):
                return
            version, request, _, host, _, mechanism, *credentials = self.socket.recv_multipart()
            is_curve = mechanism == b"CURVE"
            user = self._admit(format_key(credentials[0]), host.decode()) if is_curve else None
            status = b"200" if user else b"400"
            self.socket.send_multipart([version, request, status, b"", (user or "").encode(), b""])

    def close(self) -> None:
        self.socket.unbind(_ENDPOINT)  # Closing alone frees the name only a moment later.
        self.socket.close()
