"""`GET /channels/NAME`: a page of events, or a stream of them."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from ...client.flows import seconds
from ...client.reading import BULK_EVENTS, make_filter, make_start
from ...model.cloudevents import json_line, to_json
from ...model.cursor import OLDEST
from ...model.errors import InvalidConfigError, NodeUnavailableError, TidelogError
from ...transport.messages.client import Locate
from .connection import Connection
from .doorbell import Doorbell, Follower
from .feed import Feed, Pages
from .limits import PIECE_BYTES
from .parameters import check_parameters, count
from .replies import describe

_DEFAULT_LIMIT, _MAX_LIMIT = 100, 10_000
_MAX_WAIT_S = 60.0
_PARAMETERS = ("after", "since", "last", "type", "subject", "limit", "timeout")


class Reading:
    def __init__(self, pages: Pages, doorbell: Doorbell) -> None:
        self._pages, self._doorbell = pages, doorbell

    async def handle(self, request: Request) -> Response:
        query, connection = request.query_params, Connection.of(request.scope)
        check_parameters(query, _PARAMETERS)
        limit, wait_s = count(query, "limit"), seconds("timeout", query.get("timeout", 0))
        if limit == 0:
            raise InvalidConfigError("limit: it must be at least 1.")
        start = _start(request)
        feed = Feed(self._pages, connection, start, await self._pages.locate(start))
        following = self._doorbell.follow(start.filter, connection)
        if "text/event-stream" in request.headers.get("accept", ""):
            stream = _stream(feed, request.state.exits.enter_context(following), limit)
            return StreamingResponse(stream, 200, {"X-Accel-Buffering": "no"}, "text/event-stream")
        size = min(limit or _DEFAULT_LIMIT, _MAX_LIMIT)
        if not await feed.fetch(size) and wait_s:
            with following as follower:
                await _await_events(feed, follower, size, min(wait_s, _MAX_WAIT_S))
        return StreamingResponse(_page(feed, size), media_type="application/json")


def _start(request: Request) -> Locate:
    query = request.query_params
    filter = make_filter(request.path_params["name"], query.getlist("type"), query.get("subject"))
    after, since, last = query.get("after"), query.get("since"), count(query, "last")
    if resumed := request.headers.get("last-event-id"):
        after, since, last = resumed, None, None
    return make_start(filter, after, since, last, OLDEST)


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
        if (left_s := deadline - time.monotonic()) <= 0:
            break
        if not feed.truncated:
            await connection.wait_until(lambda: follower.has_news, left_s)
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


async def _stream(feed: Feed, follower: Follower, limit: int | None) -> AsyncIterator[bytes]:
    left, quiet_s = limit or 1 << 62, follower.connection.commons.limits.keep_alive_s

    def comment(text: str) -> bytes:
        """Its id lets a client that has had no event yet resume from where it began."""
        return f": {text}\nid: {feed.cursor}\n\n".encode()

    def texts() -> Iterable[bytes]:
        nonlocal left
        for event in feed.hand_out(left):
            left -= 1
            yield b"id: %b\ndata: %b\n\n" % (feed.cursor.encode(), to_json(event))

    yield comment("connected")
    while left and not follower.connection.is_ending:
        try:
            size = min(left, BULK_EVENTS)
            found = await _await_events(feed, follower, size, quiet_s, is_patient=True)
        except NodeUnavailableError:
            feed.release()
            yield comment("waiting for the node")
            continue
        except TidelogError as error:
            yield b"event: error\ndata: %b\n\n" % json_line(describe(error))
            return
        if not found:
            yield comment("nothing new")
        async for piece in _pieces(texts()):
            yield piece
            del piece  # It may be large, and the next may be long in coming.
        feed.release()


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
