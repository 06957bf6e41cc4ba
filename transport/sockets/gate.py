"""Decides which keys may complete a handshake with the listening socket."""

from collections.abc import Callable

import zmq

from ..directory.keys import format_key
from .zeromq import context, is_readable


class Gate:
    """ZeroMQ's authentication handler. Create it before the socket that it guards is bound."""

    def __init__(self, admits: Callable[[str, str], bool]) -> None:
        """`admits` is given a key, and the host that it came from."""
        self._admits = admits
        self.socket = context().socket(zmq.REP)
        self.socket.linger = 0
        self.socket.bind("inproc://zeromq.zap.01")

    def answer(self) -> None:
        while is_readable(self.socket):
            version, request, _, host, _, mechanism, *credentials = self.socket.recv_multipart()
            key = format_key(credentials[0]) if mechanism == b"CURVE" else ""
            status = b"200" if key and self._admits(key, host.decode()) else b"400"
            # The key becomes the user id of every frame on that connection.
            self.socket.send_multipart([version, request, status, b"", key.encode(), b""])
