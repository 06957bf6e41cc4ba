"""The events that the console lists, and the one that it opens. These routes are its own.

A place is a sequence number, which unlike a cursor cannot expire. A reply holds every event that
matches between its `after` and its `until`, so that stretches join with no gap and no repeat.

The node reads only forwards. To go back, we read the stretch that ends where we stand: a longer one
each time if it fits in a page, and a shorter one if it does not.
"""

import base64
import time
from itertools import takewhile

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from ...client.reading import make_filter
from ...model.cloudevents import json_line, to_json
from ...model.cursor import OLDEST, Cursor
from ...model.data import BINARY
from ...model.errors import CursorExpiredError, InvalidCursorError
from ...model.event import Event
from ...model.filter import Filter
from ...model.limits import MAX_NUMBER
from ...transport.messages.client import Events, Locate, Located, Poll
from .connection import Connection
from .feed import Feed, Pages
from .parameters import check_parameters, count, moment_ms
from .reports import Report
from .selection import Selection

_ROWS = 50
_PAGE_EVENTS = 4 * _ROWS
_PREVIEW_LENGTH = 240
_SEARCH_S = 1.0
"""A reply that is not full by then says how far it got, and the console asks for the rest."""
_NOTHING = Filter("-", within=())
_PARAMETERS = ("channel", "type", "subject", "after", "until", "time", "rows")


class Preview(Struct):
    """An event's row. Fifty whole events could take 50 MiB."""

    seq: int
    cursor: str
    time: str | None
    channel: str | None
    type: str
    subject: str
    origin: str | None
    data: str

    @classmethod
    def of(cls, event: Event) -> "Preview":
        data = bytes(memoryview(event.data)[: _PREVIEW_LENGTH + 1])
        if isinstance(event.data, BINARY):
            text = f"base64 {base64.b64encode(data).decode()}"
        else:
            text = data.decode(errors="ignore")
        return cls(
            _seq(event.cursor),
            str(event.cursor),
            event.time,
            event.channel,
            _shortened(event.type),
            _shortened(event.subject or ""),
            event.origin,
            text + "…" if len(data) > _PREVIEW_LENGTH else text,
        )


class Stretch(Struct):
    events: list[Preview]
    """The oldest first."""
    after: int
    until: int
    more: bool | None = None
    """Whether an event matches beyond it, the way that it was read. None if the time ran out."""


class Browsing:
    def __init__(self, pages: Pages) -> None:
        self._pages = pages

    async def stretch(self, request: Request) -> Response:
        """The newest rows after `after` and up to `until` or `time`.

        With `after` alone, it reads the other way, and gives the oldest.
        """
        query = request.query_params
        check_parameters(query, _PARAMETERS)
        filter = make_filter(query.get("channel", "*"), query.get("type"), query.get("subject"))
        after, until = count(query, "after"), count(query, "until")
        rows = min(count(query, "rows") or _ROWS, _ROWS)
        if query.get("time"):
            start = Locate(filter, since_ms=moment_ms(query, "time"))
            until = _seq((await self._pages.locate(start)).cursor)
        search = _Search(self._pages, Connection.of(request.scope), filter)
        first = await search.nearest(after or 0)
        last = await search.nearest(MAX_NUMBER if until is None else until)
        is_forwards = after is not None and until is None
        found = await (search.oldest if is_forwards else search.newest)(first, last, rows)
        return await Report(json_line(found)).reply(request)

    async def event(self, request: Request) -> Response:
        check_parameters(request.query_params, ("cursor",))
        cursor, connection = request.query_params.get("cursor"), Connection.of(request.scope)
        seq = _seq(cursor)
        feed = await _Search(self._pages, connection, Filter("*")).feed(max(seq - 1, 0), seq)
        await feed.fetch(1)
        for event in feed.hand_out(1):
            if event.cursor == cursor:
                return Response(to_json(event), media_type="application/json")
        raise InvalidCursorError(f"this node has no event at {cursor}. It may have been removed.")


class _Search:
    def __init__(self, pages: Pages, connection: Connection, filter: Filter) -> None:
        self._pages, self._connection, self._filter = pages, connection, filter
        self._deadline = time.monotonic() + _SEARCH_S

    async def nearest(self, seq: int) -> int:
        """`seq`, or the end of the journal that it lies beyond."""
        return _seq((await self._place(seq)).cursor)

    async def feed(self, after: int, until: int) -> Feed:
        place = await self._place(after)
        start = Located(place.cursor, until, place.repairs)
        return Feed(self._pages, self._connection, Selection(Locate(self._filter)), start, until)

    async def oldest(self, first: int, last: int, rows: int) -> Stretch:
        found = Stretch([], first, first)
        while found.until < last and len(found.events) <= rows:
            events, found.until = await self._page(found.until, last)
            found.events += events
            if self._is_late() and found.until < last and len(found.events) <= rows:
                return found
        found.more = len(found.events) > rows
        if found.more:
            found.until = found.events[rows].seq - 1
            del found.events[rows:]
        return found

    async def newest(self, first: int, last: int, rows: int) -> Stretch:
        found, span = Stretch([], last, last), rows + 1
        while found.after > first and len(found.events) <= rows:
            if self._connection.is_ending or (self._is_late() and found.after < last):
                return found
            after = max(first, found.after - span)
            events, reached = await self._page(after, found.after)
            if reached < found.after:
                span = max((found.after - after) // 2, 1)
            else:
                found.events[:0], found.after, span = events, after, span * 2
        found.more = len(found.events) > rows
        if found.more:
            found.after = found.events[-rows - 1].seq
            del found.events[:-rows]
        return found

    async def _page(self, after: int, until: int) -> tuple[list[Preview], int]:
        """The first events of a stretch, and the place up to which they are all."""
        feed = await self.feed(after, until)
        try:
            await feed.fetch(_PAGE_EVENTS)
        except CursorExpiredError:
            return [], after  # Retention ran just now. The next feed will know of it.
        previews = map(Preview.of, feed.hand_out(_PAGE_EVENTS))
        # A page ends with a whole batch, which may go on past `until`.
        events = list(takewhile(lambda event: event.seq <= until, previews))
        feed.release()
        return events, min(_seq(feed.cursor), until)

    async def _place(self, seq: int) -> Events:
        """A poll that matches nothing costs no reading, and ends with the cursor of `until`."""
        return await self._pages.poll(Poll(_NOTHING, OLDEST, 1, until=seq))

    def _is_late(self) -> bool:
        return time.monotonic() > self._deadline


def _seq(cursor: object) -> int:
    return Cursor.parse(cursor).seq


def _shortened(text: str) -> str:
    return text[:_PREVIEW_LENGTH] + "…" if len(text) > _PREVIEW_LENGTH else text
