"""`/healthz`, `/metrics`, and what the console shows. Each answers soon if the node is down."""

import asyncio
from contextlib import suppress
from typing import Any

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import Request
from starlette.responses import Response

from ...client import NodeUnavailableError, TidelogError, connect_async
from ...model.status import NodeStatus
from ...transport.directory.layout import NodeDirectory
from ..audit_trail import recent_records
from .metrics import Snapshot
from .replies import json_reply

_TIMEOUT_S = 1.0
_AUDIT_RECORDS = 30


class Monitor:
    def __init__(self, directory: NodeDirectory) -> None:
        self._directory = directory
        self._bus = connect_async(directory.path, _TIMEOUT_S)
        self._consumers: list[dict[str, Any]] = []
        self._counting: asyncio.Task[None] | None = None

    async def health(self, request: Request) -> Response:
        status = await self._bus.status()
        verdict = {"healthy": status["healthy"], "problems": status["problems"]}
        return json_reply(verdict, 200 if status["healthy"] else 503)

    async def metrics(self, request: Request) -> Response:
        status = await self._status()
        snapshot = Snapshot(status, await self._lags() if status else [])
        return Response(generate_latest(snapshot), media_type=CONTENT_TYPE_LATEST)

    async def overview(self, request: Request) -> Response:
        status = await self._status()
        consumers = await self._lags() if status else []
        audit = await asyncio.to_thread(recent_records, self._directory, _AUDIT_RECORDS)
        return json_reply({"status": status, "consumers": consumers, "audit": audit})

    async def _status(self) -> NodeStatus | None:
        try:
            return msgspec.convert(await self._bus.status(), NodeStatus)
        except NodeUnavailableError:
            return None

    async def _lags(self) -> list[dict[str, Any]]:
        """A long backlog is slow to count, so one count runs at a time, and is not waited out."""
        if self._counting is None or self._counting.done():
            self._counting = asyncio.create_task(self._count())
        await asyncio.wait([self._counting], timeout=_TIMEOUT_S)
        return self._consumers

    async def _count(self) -> None:
        with suppress(TidelogError):
            self._consumers = await self._bus.consumers()
