"""Runs flows over real connections, blocking the calling thread."""

import itertools
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from ..model.errors import InvalidEventError, NodeUnavailableError, TidelogError
from ..transport.messages.envelope import Body, encode
from ..transport.sockets.direct import DirectConnection
from ..transport.sockets.fragments import FIRST_BYTES
from ..transport.sockets.targets import ConnectionLostError, Local, Target
from .protocol import Call, Flow, Pause

if TYPE_CHECKING:
    from ..transport.sockets.connection import Connection

T = TypeVar("T")
AnyConnection: TypeAlias = "Connection | DirectConnection"

_IDLE_CONNECTIONS = 96
_LEAST_DIAL_S = 0.25
_HANDSHAKE_BYTES = 800


class Connections:
    """Lends a client's connections, each to one borrower, so threads never share a socket."""

    def __init__(self, target: Target) -> None:
        self.target, self._create = target, _connector(target)
        self.ids = itertools.count(1)
        self._idle: list[AnyConnection] = []
        self._closed = False
        self._handshake_s = 0.0
        """The last one's, over a network. It is all that is known of how thin the link is."""

    def take_and_send(self, call: Call, frame: bytes) -> "AnyConnection | None":
        """An idle connection that took the frame, if there is one."""
        while call.to == "broker":
            try:
                connection = self._idle.pop()
            except IndexError:
                break
            if connection.pid != os.getpid():
                continue  # It belongs to the parent of a fork.
            if connection.is_fresh() and connection.send(frame):
                return connection
            connection.close()
        return None

    def create(self, call: Call) -> AnyConnection:
        return self._create(call.to)

    def on_dialled(self, began_at: float) -> None:
        if not isinstance(self.target, Local):
            self._handshake_s = time.monotonic() - began_at

    def on_sent(self, call: Call, frame: bytes) -> None:
        """Nothing can be heard until two of its fragments have crossed, and one of the reply."""
        if self._handshake_s:
            unheard = min(len(frame), 2 * FIRST_BYTES) + FIRST_BYTES
            crossing_s = self._handshake_s * unheard / _HANDSHAKE_BYTES
            call.deadline = max(call.deadline, time.monotonic() + crossing_s)

    def give_back(self, call: Call, connection: AnyConnection) -> None:
        if call.to == "broker" and not self._closed and len(self._idle) < _IDLE_CONNECTIONS:
            self._idle.append(connection)
        else:
            connection.close()

    def close(self) -> None:
        self._closed = True
        while self._idle:
            connection = self._idle.pop()
            if connection.pid == os.getpid():
                connection.close()


def encode_request(id: int, call: Call) -> bytes:
    try:
        return encode(id, call.request)
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidEventError(f"an argument cannot be sent: {error}.") from None


def dial_deadline(call: Call) -> float:
    return max(call.deadline, time.monotonic() + _LEAST_DIAL_S)


def send(connection: AnyConnection, frame: bytes) -> None:
    if not connection.send(frame):
        raise NodeUnavailableError("the node closed the connection.")


def is_overdue(call: Call, connection: AnyConnection) -> bool:
    """A request or a reply that is still crossing is waited for."""
    return time.monotonic() > max(call.deadline, connection.next_fragment_by)


def is_abandoned(call: Call) -> bool:
    return call.abandoned is not None and call.abandoned()


def _connector(target: Target) -> Callable[[str], AnyConnection]:
    if isinstance(target, Local):
        return lambda to: DirectConnection(Local(target.directory, to))
    # Importing zmq would slow down every command, and needs descriptors that may run out later.
    from ..transport.sockets.connection import Connection

    return lambda _: Connection(target)


class Driver:
    def __init__(self, target: Target) -> None:
        self.connections = Connections(target)

    def close(self) -> None:
        self.connections.close()

    def run(self, flow: Flow[T]) -> T:
        try:
            step = next(flow)
            while True:
                try:
                    result = self._perform(step)
                except (TidelogError, ConnectionLostError) as error:
                    step = flow.throw(error)
                else:
                    step = flow.send(result)
        except StopIteration as finished:
            outcome: T = finished.value
            return outcome

    def _perform(self, call: Call | Pause) -> Body | None:
        if isinstance(call, Pause):
            time.sleep(call.seconds)
            return None
        id = next(self.connections.ids)
        frame = encode_request(id, call)
        connection = self.connections.take_and_send(call, frame)
        try:
            if connection is None:
                connection, began_at = self.connections.create(call), time.monotonic()
                connection.dial(dial_deadline(call))
                self.connections.on_dialled(began_at)
                send(connection, frame)
            self.connections.on_sent(call, frame)
            if call.meanwhile:
                call.meanwhile()
            while (reply := connection.reply_to(id)) is None:
                if is_overdue(call, connection) or is_abandoned(call):
                    raise ConnectionLostError
        except BaseException:
            if connection:
                connection.close()
            raise
        self.connections.give_back(call, connection)
        return reply
