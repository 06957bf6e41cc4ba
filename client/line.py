"""A connection while an asyncio loop has calls on it, and the task that serves them.

Each call gets its reply or an error, as `Call` promises. The connection goes back for reuse only if
every request on it was answered. Otherwise it is closed, so the node stops working for no one.
"""

import asyncio
import copy
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from ..transport.messages.envelope import Body
from ..transport.sockets.targets import DIAL_TICK_S, TICK_S, ConnectionLostError
from .driver import AnyConnection, Connections, dial_deadline, is_abandoned, is_overdue, send
from .protocol import Call


class Line:
    def __init__(self, connections: Connections, on_end: Callable[["Line"], object]) -> None:
        """It ends when its last call does, so `ask` must follow before the loop's next turn."""
        self._connections, self._on_end = connections, on_end
        self._loop = asyncio.get_running_loop()
        self._connection: AnyConnection | None = None
        self._calls: dict[int, tuple[Call, asyncio.Future[Body]]] = {}
        self._unsent: deque[tuple[int, bytes]] = deque()
        self._unanswered = 0
        self._woken = asyncio.Event()
        self._task = self._loop.create_task(self._run())

    def __len__(self) -> int:
        return len(self._calls)

    async def ask(self, id: int, call: Call, frame: bytes) -> Body:
        reply: asyncio.Future[Body] = self._loop.create_future()
        self._calls[id] = call, reply
        self._unsent.append((id, frame))
        self._woken.set()
        try:
            if call.meanwhile:
                await asyncio.sleep(0)  # The request leaves first.
                call.meanwhile()
            return await reply
        finally:
            if not reply.cancel() and not reply.cancelled():
                reply.exception()  # Or asyncio logs an error that came with a cancellation.
            if self._calls.pop(id, None):
                self._woken.set()

    async def _run(self) -> None:
        failure: Exception = ConnectionLostError()
        try:
            if self._calls:
                await self._serve()
        except Exception as error:
            failure = error
        finally:
            self._on_end(self)
            if self._connection:
                self._connection.close()
            unsent = {id for id, _ in self._unsent}
            for id in list(self._calls):
                self._settle(id, copy.copy(failure) if id in unsent else ConnectionLostError())

    async def _serve(self) -> None:
        while self._unsent[0][0] not in self._calls:
            self._unsent.popleft()
        id, frame = self._unsent[0]
        first, _ = self._calls[id]
        connection = self._connection = self._connections.take_and_send(first, frame)
        if connection:
            self._count_sent()
        else:
            connection = self._connection = self._connections.create(first)
            began_at = time.monotonic()
            for _ in connection.dialling(dial_deadline(first)):
                await self._activity(connection, DIAL_TICK_S)
                if not self._calls:
                    return
            self._connections.on_dialled(began_at)
        check_at = time.monotonic() + TICK_S
        while True:
            self._exchange(connection)
            if (now := time.monotonic()) >= check_at:
                check_at = now + TICK_S
                self._check(connection)
            if not self._calls:
                break
            await self._activity(connection, check_at - now)
        if not self._unanswered:
            self._connection = None
            self._connections.give_back(first, connection)

    def _exchange(self, connection: AnyConnection) -> None:
        while self._unsent:
            id, frame = self._unsent[0]
            if id in self._calls:
                send(connection, frame)
                self._count_sent()
            else:
                self._unsent.popleft()
        for envelope in connection.arrivals():
            self._unanswered -= 1
            self._settle(envelope.id, envelope.body)

    def _count_sent(self) -> None:
        id, frame = self._unsent.popleft()
        self._connections.on_sent(self._calls[id][0], frame)
        self._unanswered += 1

    def _check(self, connection: AnyConnection) -> None:
        for id, (call, _) in list(self._calls.items()):
            if is_abandoned(call):
                self._settle(id, ConnectionLostError())
            elif is_overdue(call, connection):
                raise ConnectionLostError  # New calls would keep a dead connection in use for ever.

    def _settle(self, id: int, outcome: Body | Exception) -> None:
        with suppress(KeyError, asyncio.InvalidStateError):  # Its caller has been cancelled.
            _, reply = self._calls.pop(id)
            if isinstance(outcome, Exception):
                reply.set_exception(outcome)
            else:
                reply.set_result(outcome)

    async def _activity(self, connection: AnyConnection, timeout_s: float) -> None:
        """Waits until the connection or the calls may have changed."""
        loop, fd, woken = self._loop, connection.fileno(), self._woken
        woken.clear()
        loop.add_reader(fd, woken.set)
        if is_sending := connection.is_sending:
            loop.add_writer(fd, woken.set)
        timer = loop.call_later(timeout_s, woken.set)
        try:
            await woken.wait()
        finally:
            timer.cancel()
            loop.remove_reader(fd)
            if is_sending:
                loop.remove_writer(fd)
