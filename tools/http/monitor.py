"""`/healthz`, `/metrics`, and what the console shows. Each answers soon if the node is down.

However many ask at once, each answer is made once, and they share it.
"""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, Generic, TypeVar

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import Request
from starlette.responses import Response

from ...client import NodeUnavailableError, TidelogError, connect_async
from ...model.cloudevents import json_line
from ...model.status import NodeStatus
from ...transport.directory.layout import NodeDirectory
from ..audit_trail import recent_records
from .connection import Connection
from .metrics import Snapshot
from .replies import json_reply

_TIMEOUT_S = 1.0
_AUDIT_RECORDS = 30
_CONSOLE_ROWS = 1000

T = TypeVar("T")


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
    def __init__(self, directory: NodeDirectory) -> None:
        self._directory = directory
        self._bus = connect_async(directory.path, _TIMEOUT_S)
        self._consumers: list[dict[str, Any]] = []
        self._health, self._counting = _Shared(self._judge), _Shared(self._count)
        self._metrics, self._overview = _Shared(self._expose), _Shared(self._survey)

    async def health(self, request: Request) -> Response:
        verdict = await self._health.run()
        return json_reply(verdict, 200 if verdict["healthy"] else 503)

    async def metrics(self, request: Request) -> Response:
        return await _reply(request, await self._metrics.run(), CONTENT_TYPE_LATEST)

    async def overview(self, request: Request) -> Response:
        return await _reply(request, await self._overview.run(), "application/json")

    async def _judge(self) -> dict[str, Any]:
        status = await self._bus.status(channels=False)
        return {"healthy": status["healthy"], "problems": status["problems"]}

    async def _expose(self) -> bytes:
        status = await self._status()
        snapshot = Snapshot(status, await self._lags() if status else [])
        return await asyncio.to_thread(generate_latest, snapshot)

    async def _survey(self) -> bytes:
        status, channel_count = await self._status(), 0
        if status:
            channel_count = len(status.channels)
            del status.channels[_CONSOLE_ROWS:], status.holes[_CONSOLE_ROWS:]
        consumers = await self._lags() if status else []
        audit = await asyncio.to_thread(recent_records, self._directory, _AUDIT_RECORDS)
        parts = {"status": status, "consumers": consumers, "audit": audit}
        return json_line(parts | {"channel_count": channel_count}) + b"\n"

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


async def _reply(request: Request, body: bytes, media_type: str) -> Response:
    connection = Connection.of(request.scope)
    await connection.hold(connection.commons.reports, len(body))
    return Response(body, media_type=media_type)
