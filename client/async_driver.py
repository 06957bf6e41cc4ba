"""Runs flows on an asyncio loop. A call that is cancelled takes its connection with it."""

import asyncio
from typing import TypeVar

from ..model.errors import TidelogError
from ..transport.messages.envelope import Body
from ..transport.sockets import zeromq
from ..transport.sockets.connection import Connection
from ..transport.sockets.targets import TICK_S, ConnectionLostError, Target
from .driver import Connections, check_waiting, dial_deadline, encode_request, send_first
from .protocol import Call, Flow, Pause

T = TypeVar("T")

_DIAL_TICK_S = 0.005


class AsyncDriver:
    def __init__(self, target: Target) -> None:
        self.connections = Connections(target, Connection)

    async def run(self, flow: Flow[T]) -> T:
        try:
            step = next(flow)
            while True:
                try:
                    result = await self._perform(step)
                except (TidelogError, ConnectionLostError) as error:
                    step = flow.throw(error)
                else:
                    step = flow.send(result)
        except StopIteration as finished:
            outcome: T = finished.value
            return outcome

    async def _perform(self, call: Call | Pause) -> Body | None:
        if isinstance(call, Pause):
            await asyncio.sleep(call.seconds)
            return None
        id = next(self.connections.ids)
        frame = encode_request(id, call)
        connection = self.connections.take_and_send(call, frame)
        try:
            if connection is None:
                connection = self.connections.create(call)
                for _ in connection.dialling(dial_deadline(call)):
                    await _activity(connection, _DIAL_TICK_S)
                send_first(connection, frame)
            if call.meanwhile:
                call.meanwhile()
            while (reply := connection.reply_to(id, zeromq.NOBLOCK)) is None:
                check_waiting(call, connection)
                if not zeromq.is_readable(connection.socket):
                    await _activity(connection, TICK_S)
        except BaseException:
            if connection:
                connection.close()
            raise
        self.connections.give_back(call, connection)
        return reply


async def _activity(connection: Connection, timeout_s: float) -> None:
    """Waits until the socket's state may have changed. Nothing is received, so nothing is lost."""
    loop, fd = asyncio.get_running_loop(), connection.socket.fileno()
    woken = asyncio.Event()
    loop.add_reader(fd, woken.set)
    timer = loop.call_later(timeout_s, woken.set)
    try:
        await woken.wait()
    finally:
        timer.cancel()
        loop.remove_reader(fd)
