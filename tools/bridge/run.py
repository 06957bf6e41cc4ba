"""A running bridge: it connects, moves events each way, and starts again after any failure."""

import asyncio
import signal
import time
from contextlib import AsyncExitStack, closing, suppress

from ...model.errors import TidelogError
from ...transport.directory.bridges import Notice
from ..common.terminal import say
from .inbound import Inbound
from .member import Member
from .node import RETRY_S, Node
from .outbound import Outbound
from .reporting import Reporter
from .system import Connection, OutageError, System

_LONGEST_RETRY_S = 5.0
_STOP_S = 3.0
_REPORT_S = 0.5
_REST_AFTER_COUNTING = 50
"""Counting a long backlog is slow, so it gets one part of the time in this many."""


def run_bridge(member: Member, system: System, reporter: Reporter) -> None:
    with closing(Notice(member.directory, member.name)) as notice:
        asyncio.run(_Bridge(member, system, reporter, notice).run())


class _Bridge:
    def __init__(self, member: Member, system: System, reporter: Reporter, notice: Notice) -> None:
        self._system, self._reporter, self._notice = system, reporter, notice
        self._node = Node(member, reporter, system.has_one_pattern)
        self._outbound = Outbound(self._node, system, reporter) if system.routes.outward else None
        self._inbounds: list[Inbound] = []
        self._unsent: int | None = 0

    async def run(self) -> None:
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        try:
            with closing(self._node):
                async with AsyncExitStack() as held, asyncio.TaskGroup() as tasks:
                    work = tasks.create_task(self._work())
                    await stop.wait()
                    await self._come_to_rest(held)
                    work.cancel()
        except* TidelogError as errors:
            raise _first(errors) from None

    async def _come_to_rest(self, held: AsyncExitStack) -> None:
        directions = filter(None, [self._outbound, *self._inbounds])
        resting = asyncio.gather(*(held.enter_async_context(own.busy) for own in directions))
        with suppress(TimeoutError):
            await asyncio.wait_for(resting, _STOP_S)

    async def _work(self) -> None:
        if not self._notice.take():
            say(f"standing by, since bridge {self._reporter.status.name} is running")
            while not self._notice.take():
                await asyncio.sleep(RETRY_S)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._report())
            if self._outbound:
                tasks.create_task(self._count(self._outbound))
            await self._stay_connected()

    async def _stay_connected(self) -> None:
        system, retry_s = self._system, RETRY_S
        while True:
            if self._outbound:
                await self._outbound.prepare()
            began_at = time.monotonic()
            try:
                async with system.connect() as connection:
                    self._reporter.on_connected(system.address)
                    await self._use(connection)
            except* OutageError as errors:
                self._reporter.on_outage(system.address, str(_first(errors)))
            has_lasted = time.monotonic() > began_at + _LONGEST_RETRY_S
            retry_s = RETRY_S if has_lasted else min(1.5 * retry_s, _LONGEST_RETRY_S)
            await asyncio.sleep(retry_s)

    async def _use(self, connection: Connection) -> None:
        node, routes = self._node, self._system.routes
        self._inbounds = [Inbound(node, routes, self._reporter, own) for own in connection.sources]
        try:
            async with asyncio.TaskGroup() as tasks:
                for inbound in self._inbounds:
                    tasks.create_task(inbound.run())
                if self._outbound:
                    tasks.create_task(self._outbound.run(connection))
                await connection.watch()
        finally:
            self._inbounds = []

    async def _report(self) -> None:
        while True:
            status, unsent = self._reporter.current(), self._unsent
            status.lag = None if unsent is None else unsent + sum(own.lag for own in self._inbounds)
            self._notice.post(status)
            await asyncio.sleep(_REPORT_S)

    async def _count(self, outbound: Outbound) -> None:
        due_at = 0.0
        while True:
            if outbound.is_level and self._reporter.status.connected:
                self._unsent, due_at = 0, 0.0
            elif (began_at := time.monotonic()) >= due_at:
                try:
                    self._unsent = await self._node.lag()
                except TidelogError:
                    self._unsent = None
                rest_s = _REST_AFTER_COUNTING * (time.monotonic() - began_at)
                due_at = time.monotonic() + min(rest_s, 60.0) if self._unsent else 0.0
            await asyncio.sleep(2 * _REPORT_S)


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
