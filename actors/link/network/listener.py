"""The listening socket, seen as separate connections that can be told apart and ended.

ZeroMQ shows a connection in three places that do not name each other: the monitor gives its
descriptor, the gate its key, and a frame its descriptor and what the gate said. A descriptor is
used again as soon as it is closed, while frames of the old connection may still be queued. So
connections are numbered as they are accepted, and the gate stamps each with the next number: a
frame belongs to the present holder of its descriptor only if that was accepted before the stamp.
"""

import os
import socket
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import zmq

from ....transport.directory.keys import KeyPair
from ....transport.sockets import zeromq
from ....transport.sockets.gate import Gate
from .seats import Seats

_FRAMES_PER_TURN = 256
_FAREWELL_MS = 100
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


@dataclass(slots=True)
class _Caller:
    connection: int
    descriptor: int
    sender: tuple[bytes, str] | None = None
    """The routing id and the user id. The caller chooses the first, so it is no identity."""
    key: str = ""
    is_heard: bool = True


class Listener:
    def __init__(
        self,
        port: socket.socket,
        keys: KeyPair,
        admits: Callable[[str, str], bool],
        numbers: Iterator[int],
        seats: Seats,
    ) -> None:
        self._port, self._admits, self._numbers, self._seats = port, admits, numbers, seats
        self._callers: dict[int, _Caller] = {}
        self._by_descriptor: dict[int, _Caller] = {}
        self._by_sender: dict[tuple[bytes, str], _Caller] = {}
        self._ended: list[_Caller] = []
        self._spare = port.dup()
        """Holds a descriptor, because a connection must be ended just when none is free."""
        self._gate = Gate(self._admit)
        self._router = zeromq.network_router(keys)
        self._watch = zeromq.Watch(self._router, zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED)
        self._router.use_fd = os.dup(port.fileno())
        self._router.bind("tcp://*:0")  # With a descriptor given, the address is only a label.
        self.sockets = self._gate.socket, self._router, self._watch.socket

    def has_knock(self) -> bool:
        """Whether a key is waiting to be admitted."""
        return zeromq.is_readable(self._gate.socket)

    def _admit(self, key: str, host: str) -> str | None:
        self._follow_watch()
        return f"{next(self._numbers)} {key}" if self._admits(key, host) else None

    def _follow_watch(self) -> None:
        for event, descriptor in self._watch.events():
            if gone := self._by_descriptor.pop(descriptor, None):
                self._seats.leave(gone.connection)
                self._ended.append(gone)
            if event == zmq.EVENT_ACCEPTED:
                caller = _Caller(next(self._numbers), descriptor)
                self._callers[caller.connection] = self._by_descriptor[descriptor] = caller
                self._seats.stand(caller.connection, time.monotonic())

    def receive(self) -> Iterator[tuple[int, str, bytes]]:
        """One turn's fragments, each with its connection and that connection's key."""
        self._follow_watch()
        self._gate.answer()
        for _ in range(_FRAMES_PER_TURN):
            if not zeromq.is_readable(self._router):
                return
            address, frame = self._router.recv(), self._router.recv(copy=False)
            zeromq.skip_rest(self._router)
            sender = address, str(frame.get("User-Id"))
            caller = self._by_sender.get(sender) or self._identify(sender, frame)
            if caller and caller.is_heard:
                yield caller.connection, caller.key, frame.bytes

    def _identify(self, sender: tuple[bytes, str], frame: zmq.Frame) -> _Caller | None:
        stamp, key = sender[1].split(" ")
        caller = self._by_descriptor.get(int(frame.get(zmq.SRCFD)))
        if caller is None or caller.connection > int(stamp):
            return None
        caller.sender, caller.key = sender, key
        self._by_sender[sender] = caller
        return caller

    def take_ended(self) -> list[int]:
        """Call it after `receive`, so that a connection's last words come before its end."""
        ended, self._ended = self._ended, []
        for caller in ended:
            del self._callers[caller.connection]
            if caller.sender:
                del self._by_sender[caller.sender]
        return [caller.connection for caller in ended]

    def send(self, connection: int, fragment: bytes) -> bool:
        sender = self._callers[connection].sender
        return sender is not None and zeromq.send_to(self._router, sender[0], fragment)

    def dismiss(self, connection: int) -> None:
        """Hears no more from it. It may stay a while, to read why: once cut, it could not."""
        if (caller := self._callers.get(connection)) and caller.is_heard:
            caller.is_heard = False
            if self._by_descriptor.get(caller.descriptor) is caller:
                self._seats.stand(connection, time.monotonic())

    def cut(self, connection: int) -> None:
        """Ends the connection at once, if it is one of this socket's."""
        if (caller := self._callers.get(connection)) is None:
            return
        caller.is_heard = False
        self._seats.leave(connection)
        # ZeroMQ reports an end before it closes the descriptor. So if no end is reported once the
        # descriptor has been copied, the copy is of this connection and of no other.
        with suppress(OSError):
            os.dup2(caller.descriptor, self._spare.fileno(), inheritable=False)
            self._follow_watch()
            if self._by_descriptor.get(caller.descriptor) is caller:
                self._spare.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
                self._spare.shutdown(socket.SHUT_RDWR)
        os.dup2(self._port.fileno(), self._spare.fileno(), inheritable=False)

    def close(self) -> None:
        self._watch.close()
        self._router.close(linger=_FAREWELL_MS)
        self._gate.close()
        self._spare.close()
