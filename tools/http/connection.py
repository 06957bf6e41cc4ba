"""One client's connection: what it holds, and whether it is waiting for its client.

Whatever room a request took is given back when the request ends, however it ends.
"""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import cast

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn import Server
from uvicorn.protocols.http.h11_impl import H11Protocol

from ...model.cloudevents import json_line
from ...model.errors import NodeUnavailableError
from ...model.units import format_size
from .limits import PIECE_BYTES, Limits
from .replies import describe
from .room import Room, Stalls

_LONGEST_STEP_S = 0.25
_READ_BUFFER = memoryview(bytearray(PIECE_BYTES))
_TOO_SLOW = NodeUnavailableError("the body came too slowly. Nothing was stored. Send it again.")


class Commons:
    """What all connections share."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.connections: set[Connection] = set()
        self.stalls = Stalls[Connection](_LONGEST_STEP_S)
        self.uploads = Room[Connection](limits.upload_bytes, "uploads")
        self.pages = Room[Connection](limits.page_bytes, "pages")
        self.reports = Room[Connection](limits.report_bytes, "metrics and console data")
        self.rooms = self.uploads, self.pages, self.reports


class Connection(H11Protocol, asyncio.BufferedProtocol):
    def __init__(self, server: Server, commons: Commons) -> None:
        super().__init__(server.config, server.server_state, {"connection": self})
        self.commons = commons
        self.is_ending = False
        """The client has gone, or the service is stopping."""
        self._requests = 0
        self._woken = asyncio.Event()
        commons.connections.add(self)

    @staticmethod
    def of(scope: Scope) -> "Connection":
        return cast(Connection, scope["state"]["connection"])

    # What the loop and the server call

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(PIECE_BYTES)
        self.begin_stall()

    def get_buffer(self, sizehint: int) -> memoryview:
        """Left to itself, the loop reads 256 KiB ahead for every connection."""
        return _READ_BUFFER

    def buffer_updated(self, nbytes: int) -> None:
        self.data_received(bytes(_READ_BUFFER[:nbytes]))

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.commons.connections.discard(self)
        self.commons.stalls.end(self)
        self._end()

    def shutdown(self) -> None:
        super().shutdown()
        self._end()

    def _end(self) -> None:
        self.is_ending = True
        self.wake()

    # Waiting for the client

    def begin_stall(self) -> None:
        if self in self.commons.connections:
            self.commons.stalls.begin(self, time.monotonic())

    @contextmanager
    def stalling(self) -> Iterator[None]:
        self.begin_stall()
        try:
            yield
        finally:
            self.commons.stalls.end(self)

    def cut(self) -> None:
        """Ends a connection that has stalled. A request that has had no reply yet is told why."""
        self.commons.stalls.end(self)
        if self.cycle and not (self.cycle.response_started or self.transport.is_closing()):
            body = json_line(describe(_TOO_SLOW)) + b"\n"
            self.transport.write(
                b"HTTP/1.1 503 Service Unavailable\r\nRetry-After: 1\r\nConnection: close\r\n"
                b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%b"
                % (len(body), body)
            )
        self.transport.abort()

    # Waiting for the service

    def wake(self) -> None:
        self._woken.set()

    async def wait_until(self, condition: Callable[[], bool], timeout_s: float | None) -> bool:
        """False if the time ran out first, or the connection is ending."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not (condition() or self.is_ending):
                    self._woken.clear()
                    await self._woken.wait()
        return condition()

    def try_hold(self, room: "Room[Connection]", size: int) -> bool:
        """False if the connection has to queue for the room."""
        if size > PIECE_BYTES and not room.holds(self, size):
            _wake_all(room.ask(self, size))
            return room.holds(self, size)
        return True

    async def hold(self, room: "Room[Connection]", size: int, is_patient: bool = False) -> None:
        """Waits for room: for one turn, or if it `is_patient`, for as long as it takes."""
        if self.try_hold(room, size):
            return
        timeout_s = None if is_patient else self.commons.limits.turn_s
        if not await self.wait_until(lambda: room.holds(self, size), timeout_s):
            self.release(room)
            raise NodeUnavailableError(
                f"the service holds at most {format_size(room.size)} of {room.contents}, and is "
                "full. Try again."
            )

    def release(self, room: "Room[Connection]") -> None:
        _wake_all(room.release(self))

    @contextmanager
    def serving(self) -> Iterator[None]:
        """A pipelined request may begin a moment before the one ahead of it has ended."""
        self._requests += 1
        self.commons.stalls.end(self)
        try:
            yield
        finally:
            self._requests -= 1
            if not self._requests:
                for room in self.commons.rooms:
                    self.release(room)
                self.begin_stall()


def _wake_all(connections: list[Connection]) -> None:
    for connection in connections:
        connection.wake()


class InPieces:
    """Sends every reply no faster than its client reads, and lets others run between pieces."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = Connection.of(scope)

        async def send_pieces(message: Message) -> None:
            body, at = message.get("body", b""), 0
            while len(body) - at > PIECE_BYTES:
                with connection.stalling():
                    await send({**message, "body": body[at : at + PIECE_BYTES], "more_body": True})
                at += PIECE_BYTES
                await asyncio.sleep(0)
            with connection.stalling():
                await send({**message, "body": body[at:]} if at else message)

        with connection.serving(), ExitStack() as exits:
            scope["state"]["exits"] = exits  # For what a route keeps until its reply has ended.
            await self._app(scope, receive, send_pieces)
