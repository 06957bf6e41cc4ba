"""From the node to the other system: a named consumer that commits only what was accepted."""

import asyncio
from collections.abc import Sized

from ...client.reading import Reading
from ...model.errors import CursorExpiredError, TidelogError
from ...model.event import Event
from .messages import VIA
from .node import RETRY_S, Node
from .outbox import Outbox, Sending
from .reporting import Reporter
from .system import Answer, Connection, OutageError, RefusedError, System, UnsendableError

_PAGE_EVENTS = 500
_POLL_S = 30.0
"""An idle consumer commits this often, to pass the events of other channels."""
_ANSWER_S, _SLOWEST_BYTES_PER_S = 10.0, 2000
_REFUSED_S = 1.0


class Outbound:
    """It outlives connections, so a new one repeats only what was left unanswered."""

    def __init__(self, node: Node, system: System, reporter: Reporter) -> None:
        self._node, self._system, self._reporter = node, system, reporter
        self._reading: Reading | None = None
        self._outbox, self._committed = Outbox(""), ""
        self.busy = asyncio.Lock()
        """Held while a stop would make it repeat something."""

    @property
    def is_level(self) -> bool:
        return not (self._reading is None or self._outbox or self._reading.truncated)

    async def prepare(self) -> None:
        """Opens the consumer and records its progress, if the node is there."""
        with self._reporter.trying("reading"):
            self._node.require()
            await self._commit(await self._open())

    async def run(self, connection: Connection) -> None:
        while True:
            with self._reporter.trying("reading"):
                reading = await self._open()
                if not self._outbox:
                    await self._fetch(reading)
                async with self.busy:
                    failure = await self._send_all(connection)
                    await self._commit(reading)
                if failure and not isinstance(failure, RefusedError):
                    raise failure
                self._reporter.set_problem("sending", str(failure) if failure else None)
                if failure:
                    await asyncio.sleep(_REFUSED_S)
                continue
            await asyncio.sleep(RETRY_S)

    async def _open(self) -> Reading:
        if self._reading is None:
            patterns = [pattern for pattern, _ in self._system.routes.outward]
            self._reading = await self._node.subscribe(patterns)
            self._committed = self._reading.cursor
            self._outbox = Outbox(self._committed)
        return self._reading

    async def _fetch(self, reading: Reading) -> None:
        try:
            page = await self._node.run(reading.poll(_PAGE_EVENTS, _POLL_S))
        except CursorExpiredError as error:
            if self._system.stops_at_a_gap:
                raise
            await self._node.run(reading.commit(error.oldest_available_cursor))
            self._reporter.lose("retention removed events before they were sent")
            self._reading, self._outbox = None, Outbox(self._committed)
        else:
            self._outbox.add(((own, self._routes_for(own)) for own in page.events), page.cursor)

    def _routes_for(self, event: Event) -> list[str]:
        node, channel = self._node, str(event.channel)
        if channel == node.dead_channel or event.extensions.get(VIA) == node.identity:
            return []
        return self._system.routes.routes_for(channel)

    async def _commit(self, reading: Reading) -> None:
        if (position := self._outbox.position) != self._committed:
            await self._node.run(reading.commit(position))
            self._committed = position

    async def _send_all(self, connection: Connection) -> Answer:
        while due := self._outbox.due(connection.window):
            done, failures = list[Sending](), list[Exception]()
            try:
                await self._send(connection, due, done, failures)
            except BaseException:
                self._outbox.settle(done, has_failed=True)
                raise
            self._outbox.settle(done, bool(failures))
            if failures:
                return failures[0]
        return None

    async def _send(
        self,
        connection: Connection,
        due: list[Sending],
        done: list[Sending],
        failures: list[Exception],
    ) -> None:
        answers: list[asyncio.Future[Answer]] = []
        try:
            for sending in due:
                answers.append(await connection.send(sending.event, sending.route))
        except (OutageError, RefusedError, UnsendableError, TidelogError) as error:
            answers.append(asyncio.Future())
            answers[-1].set_result(error)
        for sending, future in zip(due, answers):
            answer = await _in_time(future, sending.event)
            if answer is None:
                self._reporter.status.sent += 1
            elif isinstance(answer, UnsendableError):
                await self._node.set_aside(sending.event, str(sending.event.channel), str(answer))
            else:
                failures.append(answer)
                continue
            done.append(sending)


async def _in_time(answer: asyncio.Future[Answer], event: Event) -> Answer:
    if not answer.done():
        size = len(event.data) if isinstance(event.data, Sized) else 0
        await asyncio.wait([answer], timeout=_ANSWER_S + size / _SLOWEST_BYTES_PER_S)
    if not answer.done():
        raise OutageError("an event was not answered")
    return answer.result()
