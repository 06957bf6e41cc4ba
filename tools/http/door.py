"""Lets connections in, and cuts those that have stalled.

The loop's own server accepts until the descriptors run out, and then logs every further try. This
one stops short of that, so the service can always reach its node.
"""

import asyncio
import socket
import time

from uvicorn import Server

from .connection import Commons, Connection

_TICK_S = 0.1


class Door:
    def __init__(self, server: Server, commons: Commons) -> None:
        self._server, self._commons = server, commons

    async def admit(self, listener: socket.socket) -> None:
        loop, commons = asyncio.get_running_loop(), self._commons
        async with asyncio.TaskGroup() as openings:
            while not self._server.should_exit:
                if len(commons.connections) >= commons.limits.connections:
                    await self._make_way()
                    continue
                try:
                    async with asyncio.timeout(_TICK_S):
                        await _readable(listener)
                    while len(commons.connections) < commons.limits.connections:
                        client, _ = listener.accept()
                        connection = Connection(self._server, commons)
                        openings.create_task(_open(loop, client, connection))
                except (TimeoutError, BlockingIOError, ConnectionError):
                    pass
                except OSError:  # The machine is out of descriptors or memory.
                    await self._make_way()
        listener.close()

    async def sweep(self) -> None:
        commons, limits = self._commons, self._commons.limits
        while True:
            await asyncio.sleep(_TICK_S)
            stalled = self._stalled(limits.crowded_patience_s)
            overdue = stalled if self._server.should_exit else self._stalled(limits.patience_s)
            in_the_way = (room.in_the_way(stalled) for room in commons.rooms)
            for connection in set(overdue).union(*in_the_way):
                connection.cut()

    async def _make_way(self) -> None:
        limits = self._commons.limits
        stalled = self._stalled(limits.crowded_patience_s)
        for connection in stalled[: 1 + limits.connections // 50]:
            connection.cut()
        await asyncio.sleep(0 if stalled else _TICK_S / 10)

    def _stalled(self, seconds: float) -> list[Connection]:
        return self._commons.stalls.longer_than(seconds, time.monotonic())


async def _readable(listener: socket.socket) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(listener, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(listener)


async def _open(
    loop: asyncio.AbstractEventLoop, client: socket.socket, connection: Connection
) -> None:
    try:
        await loop.connect_accepted_socket(lambda: connection, client)
    except OSError:  # The client has gone already.
        client.close()
        connection.commons.connections.discard(connection)
