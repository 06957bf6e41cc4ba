"""`/healthz`, `/metrics`, `/channels`, and the console's overview.

Each answers in seconds if the node is down. However many ask at once, each answer is made once, and
they share it.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Struct
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import Request
from starlette.responses import Response

from ...client import NodeUnavailableError, TidelogError, connect_async
from ...model.channels import ChannelRow
from ...model.cloudevents import json_line
from ...model.status import NodeStatus
from ...model.units import format_time
from ...transport.directory.layout import NodeDirectory
from ..node.audit_trail import recent_records
from .metrics import Snapshot
from .parameters import check_parameters
from .replies import json_reply
from .reports import Report

_TIMEOUT_S = 1.0
_AUDIT_RECORDS = 30
_CONSOLE_ROWS = 1000

T = TypeVar("T")


class Overview(Struct):
    """What the console asks for every few seconds."""

    status: NodeStatus | None
    """None while the node is down. It has only the first channels and holes."""
    consumers: list[dict[str, Any]]
    audit: list[msgspec.Raw]
    channel_count: int
    now: str
    """Ages are told by the node's clock, since a browser's may be wrong."""


class _Shared(Generic[T]):
    """Whoever asks while the work is under way gets the result of that run."""

    def __init__(self, work: Callable[[], Coroutine[None, None, T]]) -> None:
        self._work = work
        self._run: asyncio.Task[T] | None = None

    def run(self) -> asyncio.Task[T]:
        if self._run is None or self._run.done():
            self._run = asyncio.create_task(self._work())
        return self._run


class Monitor:
    def __init__(
        self, directory: NodeDirectory, list_channels: Callable[[], Awaitable[list[ChannelRow]]]
    ) -> None:
        self._directory, self._list_channels = directory, list_channels
        self._bus = connect_async(directory.path, _TIMEOUT_S)
        self._consumers: list[dict[str, Any]] = []
        self._health, self._counting = _Shared(self._judge), _Shared(self._count)
        self._metrics, self._overview = _Shared(self._expose), _Shared(self._survey)
        self._channels = _Shared(self._list)

    async def health(self, request: Request) -> Response:
        verdict = await self._health.run()
        return json_reply(verdict, 200 if verdict["healthy"] else 503)

    async def metrics(self, request: Request) -> Response:
        return await (await self._metrics.run()).reply(request)

    async def overview(self, request: Request) -> Response:
        return await (await self._overview.run()).reply(request)

    async def channels(self, request: Request) -> Response:
        check_parameters(request.query_params, ())
        return await (await self._channels.run()).reply(request)

    async def _judge(self) -> dict[str, Any]:
        status = await self._bus.status(channels=False)
        return {"healthy": status["healthy"], "problems": status["problems"]}

    async def _expose(self) -> Report:
        status = await self._status()
        snapshot = Snapshot(status, await self._lags() if status else [])
        return Report(await asyncio.to_thread(generate_latest, snapshot), CONTENT_TYPE_LATEST)

    async def _list(self) -> Report:
        return Report(json_line(await self._list_channels()) + b"\n")

    async def _survey(self) -> Report:
        status, channel_count = await self._status(), 0
        if status:
            channel_count = len(status.channels)
            del status.channels[_CONSOLE_ROWS:], status.holes[_CONSOLE_ROWS:]
        consumers = await self._lags() if status else []
        audit = await asyncio.to_thread(recent_records, self._directory, _AUDIT_RECORDS)
        overview = Overview(status, consumers, audit, channel_count, format_time(time.time()))
        return Report(json_line(overview) + b"\n")

    async def _status(self) -> NodeStatus | None:
        try:
            return msgspec.convert(await self._bus.status(), NodeStatus)
        except NodeUnavailableError:
            return None

    async def _lags(self) -> list[dict[str, Any]]:
        """A long backlog is slow to count, so one count runs at a time, and is not waited out."""
        await asyncio.wait([self._counting.run()], timeout=_TIMEOUT_S)
        return self._consumers

    async def _count(self) -> None:
        with suppress(TidelogError):
            self._consumers = await self._bus.consumers()
