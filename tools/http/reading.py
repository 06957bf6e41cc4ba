"""`GET /channels/NAME`: a page of events, or a stream of them.

A browser gives a stream up for good at any status but 200, and comes back after any other end. So
only what no retry can mend is refused with a status.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from ...client.flows import seconds
from ...client.reading import BULK_EVENTS
from ...model.cloudevents import json_line, to_json
from ...model.errors import InvalidConfigError, NodeUnavailableError, TidelogError
from .connection import Connection
from .doorbell import Doorbell, Follower
from .feed import Feed, Pages
from .limits import PIECE_BYTES
from .parameters import check_parameters, count
from .replies import describe
from .selection import SELECTING, Selection, parse_selection

_DEFAULT_LIMIT, _MAX_LIMIT = 100, 10_000
_MAX_WAIT_S = 60.0
_PARAMETERS = (*SELECTING, "limit", "timeout")
_STREAM = "text/event-stream"
_RETRY_MS = 1000


class Reading:
    def __init__(self, pages: Pages, doorbell: Doorbell) -> None:
        self._pages, self._doorbell = pages, doorbell

    async def handle(self, request: Request) -> Response:
        query, connection = request.query_params, Connection.of(request.scope)
        check_parameters(query, _PARAMETERS)
        limit, wait_s = count(query, "limit"), seconds("timeout", query.get("timeout", 0))
        if limit == 0:
            raise InvalidConfigError("limit: it must be at least 1.")
        selection = parse_selection(request)
        if _STREAM in request.headers.get("accept", ""):
            return await self._begin_stream(request, selection, limit)
        feed, size = (
            await self._open(selection, connection),
            min(limit or _DEFAULT_LIMIT, _MAX_LIMIT),
        )
        if not await feed.fetch(size) and wait_s and not feed.is_finished:
            with self._doorbell.follow(selection.start.filter, connection) as follower:
                await _await_events(feed, follower, size, min(wait_s, _MAX_WAIT_S))
        return StreamingResponse(_page(feed, size), media_type="application/json")

    async def _open(self, selection: Selection, connection: Connection) -> Feed:
        feed = Feed(self._pages, connection, selection, await self._pages.open(selection))
        await feed.find_end()
        return feed

    async def _try_open(self, selection: Selection, connection: Connection) -> Feed | None:
        """None after a trouble that may pass."""
        try:
            return await self._open(selection, connection)
        except TidelogError as error:
            if not error.retryable:
                raise
            return None

    async def _begin_stream(
        self, request: Request, selection: Selection, limit: int | None
    ) -> Response:
        connection, feed = Connection.of(request.scope), None
        # A request that is still unanswered when the service stops would get a 500.
        with suppress(TimeoutError):
            async with asyncio.timeout(connection.commons.limits.turn_s):
                feed = await self._try_open(selection, connection)
        if feed and feed.is_finished and selection.resumed:
            return Response(status_code=204)  # Or a browser would come back for ever.
        following = self._doorbell.follow(selection.start.filter, connection)
        try:
            follower = request.state.exits.enter_context(following)
        except NodeUnavailableError as error:
            place = feed.place if feed else selection.resumed
            body = _comment("no room", place) + b"retry: %d\n%b" % (_RETRY_MS, _error(error))
            return Response(body, 200, {"Retry-After": "1", "Connection": "close"}, _STREAM)
        stream = self._stream(selection, feed, follower, limit)
        return StreamingResponse(stream, 200, {"X-Accel-Buffering": "no"}, _STREAM)

    async def _stream(
        self, selection: Selection, feed: Feed | None, follower: Follower, limit: int | None
    ) -> AsyncIterator[bytes]:
        connection = follower.connection
        try:
            while feed is None:
                yield _comment("waiting for the node", selection.resumed)
                if await connection.wait_until(lambda: connection.is_ending, _RETRY_MS / 1000):
                    return
                feed = await self._try_open(selection, connection)
            async for piece in _follow(feed, follower, limit):
                yield piece
                del piece  # It may be large, and the next may be long in coming.
        except TidelogError as error:
            yield _error(error)


def _comment(text: str, place: str | None) -> bytes:
    """Its id lets a client that has had no event yet resume from where it began."""
    return f": {text}\nid: {place}\n\n".encode() if place else f": {text}\n\n".encode()


def _error(error: TidelogError) -> bytes:
    return b"event: error\ndata: %b\n\n" % json_line(describe(error))


async def _await_events(
    feed: Feed, follower: Follower, size: int, wait_s: float, is_patient: bool = False
) -> bool:
    """Whether the feed has events to hand out. If it has none, its cursor is still up to date."""
    connection, deadline = follower.connection, time.monotonic() + wait_s
    while not connection.is_ending:
        follower.has_news = False
        if await feed.fetch(size, is_patient):
            return True
        feed.release()
        if (left_s := deadline - time.monotonic()) <= 0 or feed.is_finished:
            break
        if not feed.truncated:
            await connection.wait_until(lambda: follower.has_news, min(left_s, feed.left_s))
    return False


async def _page(feed: Feed, size: int) -> AsyncIterator[bytes]:
    def texts() -> Iterable[bytes]:
        yield b'{"events":['
        for number, event in enumerate(feed.hand_out(size)):
            yield b"," + to_json(event) if number else to_json(event)
        yield b'],"cursor":%b,"truncated":%b}\n' % (
            json_line(feed.next_page),
            json_line(feed.truncated),
        )

    async for piece in _pieces(texts()):
        yield piece


async def _follow(feed: Feed, follower: Follower, limit: int | None) -> AsyncIterator[bytes]:
    left, quiet_s = limit or 1 << 62, follower.connection.commons.limits.keep_alive_s

    def texts() -> Iterable[bytes]:
        nonlocal left
        for event in feed.hand_out(left):
            left -= 1
            yield b"id: %b\ndata: %b\n\n" % (feed.place.encode(), to_json(event))

    yield _comment("connected", feed.place)
    while left and not (follower.connection.is_ending or feed.is_finished):
        try:
            size = min(left, BULK_EVENTS)
            found = await _await_events(feed, follower, size, quiet_s, is_patient=True)
        except NodeUnavailableError:
            feed.release()
            yield _comment("waiting for the node", feed.place)
            continue
        if not found:
            yield _comment("nothing new", feed.place)
        async for piece in _pieces(texts()):
            yield piece
            del piece
        feed.release()
    if feed.is_finished:
        yield _comment("the end", feed.place)


async def _pieces(texts: Iterable[bytes]) -> AsyncIterator[bytes]:
    """Joins small texts, and lets others run between pieces."""
    piece = bytearray()
    for text in texts:
        if piece and len(piece) + len(text) > PIECE_BYTES:
            yield bytes(piece)
            piece.clear()
            await asyncio.sleep(0)
        if len(text) > PIECE_BYTES:
            yield text
        else:
            piece += text
    if piece:
        yield bytes(piece)
