"""Replies that are made whole before they are sent: metrics, listings, and the console's data."""

import asyncio
import gzip

from starlette.requests import Request
from starlette.responses import Response

from .connection import Connection
from .limits import PIECE_BYTES


class Report:
    """Many requests may share one, and it is then compressed once for them all."""

    def __init__(self, body: bytes, media_type: str = "application/json") -> None:
        self._body, self._media_type = body, media_type
        self._compressing: asyncio.Task[bytes] | None = None

    async def reply(self, request: Request) -> Response:
        body, headers = self._body, {}
        if len(body) > PIECE_BYTES and _takes_gzip(request):
            body, headers = await self._compressed(), {"Content-Encoding": "gzip"}
        connection = Connection.of(request.scope)
        await connection.hold(connection.commons.reports, len(body))
        return Response(body, 200, headers, self._media_type)

    def _compressed(self) -> asyncio.Task[bytes]:
        if self._compressing is None:
            self._compressing = asyncio.create_task(asyncio.to_thread(gzip.compress, self._body, 3))
        return self._compressing


def _takes_gzip(request: Request) -> bool:
    """One that is given a weight may be refused by it, and plain is always allowed."""
    return "gzip" in map(str.strip, request.headers.get("accept-encoding", "").split(","))
