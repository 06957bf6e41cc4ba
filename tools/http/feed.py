"""One request's place in the journal, and the page that it is sending.

A page holds whole batches, so only the node knows how large it will be. It is kept only once there
is room for it, and stays encoded until its events are sent.
"""

import math
import time
from collections.abc import Iterator

from msgspec.structs import replace

from ...client.async_driver import AsyncDriver
from ...client.protocol import Conversation
from ...model.columns import decode_node_payload, select
from ...model.cursor import OLDEST, Cursor, drops_known, with_drops
from ...model.data import split_array
from ...model.errors import CursorExpiredError
from ...model.event import Event
from ...model.limits import MAX_NUMBER
from ...model.paging import Slice, decode_slices
from ...model.steps import finish
from ...transport.messages.client import Done, Events, Locate, Located, Poll, PollLatest
from ...transport.messages.consumers import Commit, OpenConsumer
from ...transport.messages.features import LISTS, POLICIES
from .connection import Connection
from .limits import CONSUMER_CHANGES_AT_ONCE, READS_AT_ONCE
from .selection import Selection
from .turns import Turns

_DECODED_AT_ONCE = 10_000
_SPLIT_EVENT_BYTES, _DECODED_EVENT_BYTES = 64, 500
_COPIES = 3
"""A page is held as it came, as columns, and as the JSON of the event that is on its way."""


class Pages:
    """The node, as every feed reads it."""

    def __init__(self, driver: AsyncDriver, conversation: Conversation) -> None:
        self._driver, self._conversation = driver, conversation
        self._polls = Turns(READS_AT_ONCE, "reads", conversation.timeout_s)
        self._locates = Turns(READS_AT_ONCE, "searches for a start", conversation.timeout_s)
        self._changes = Turns(
            CONSUMER_CHANGES_AT_ONCE, "calls about consumers", conversation.timeout_s
        )

    async def open(self, selection: Selection) -> Located:
        """Where a read begins: for a consumer at its commit, or at `after` if that is later."""
        start, at = selection.start, await self._find_start(selection)
        if selection.consumer is None:
            return at
        opening = OpenConsumer(selection.consumer, start.filter, at.cursor, at.repairs)
        async with self._changes:
            committed = await self._driver.run(self._conversation.request(opening, Located))
        if start.after in (None, OLDEST):
            return committed
        return max(committed, at, key=lambda own: (own.cursor, own.repairs))

    async def _find_start(self, selection: Selection) -> Located:
        start = selection.start
        needs = {POLICIES: selection.is_latest, LISTS: len(start.filter.patterns) > 1}
        for feature in filter(needs.get, needs):
            async with self._locates:
                await self._driver.run(self._conversation.require(feature))
        try:
            return await self.locate(start)
        except CursorExpiredError as error:
            if not selection.is_latest:
                raise
            # What is gone is not the latest, so nothing is missed.
            return await self.locate(Locate(start.filter, error.oldest_available_cursor))

    async def commit(self, request: Commit) -> None:
        async with self._changes:
            await self._driver.run(self._conversation.request(request, Done))

    async def locate(self, request: Locate) -> Located:
        """It waits behind no page, so that a stream opens at once."""
        async with self._locates:
            return await self._driver.run(self._conversation.request(request, Located))

    async def poll(self, request: Poll) -> Events:
        async with self._polls:
            return await self._driver.run(self._conversation.request(request, Events))


class Feed:
    def __init__(
        self,
        pages: Pages,
        connection: Connection,
        selection: Selection,
        at: Located,
        until: int | None = None,
    ) -> None:
        self._pages, self._connection, self._filter = pages, connection, selection.start.filter
        self._room, self._kind = (
            connection.commons.pages,
            PollLatest if selection.is_latest else Poll,
        )
        self._until = MAX_NUMBER if selection.is_latest else until
        """The last sequence number to read. With one, no cursor expires for `PollLatest`."""
        self._until_ms = selection.until_ms
        """Set for as long as more events could arrive before it."""
        self.cursor, self._repairs = at.cursor, at.repairs
        """After the last event that was handed out."""
        self.truncated = False
        self._slices: list[Slice] = []
        self._page_cursor = at.cursor

    @property
    def place(self) -> str:
        """The cursor for a new request, which knows nothing else of the drops that it is among."""
        return (
            with_drops(Cursor.parse(self.cursor), drops)
            if (drops := drops_known(self._repairs))
            else self.cursor
        )

    @property
    def next_page(self) -> str:
        return self.place if self.truncated else self.cursor

    @property
    def is_finished(self) -> bool:
        """Whether it has an end, and has handed out all that comes before it."""
        if self._until is None or self._until_ms is not None:
            return False
        return Cursor.parse(self.cursor).seq >= self._until

    @property
    def left_s(self) -> float:
        """How long it is until the time at which it ends."""
        return math.inf if self._until_ms is None else self._until_ms / 1000 - time.time()

    async def find_end(self) -> None:
        """While the end is still to come, the feed may go as far as the journal does now."""
        if self._until_ms is not None:
            has_passed = self.left_s <= 0
            end = await self._pages.locate(Locate(self._filter, since_ms=self._until_ms))
            self._until = Cursor.parse(end.cursor).seq
            if has_passed or self._until < end.head:
                self._until_ms = None

    async def fetch(self, max_events: int, is_patient: bool = False) -> bool:
        """Whether the next page has events. It waits for room, and never for events."""
        await self.find_end()
        while size := await self._try_fetch(max_events):
            await self._connection.hold(self._room, size, is_patient)
        if not self._slices:
            self._finish_page()
        return bool(self._slices)

    def hand_out(self, most: int) -> Iterator[Event]:
        """Whatever the page has beyond `most` is dropped."""
        for event in self._events():
            if not most:
                self.truncated, self._slices = True, []
                return
            self.cursor, most = str(event.cursor), most - 1
            yield event
        self._finish_page()

    def release(self) -> None:
        self._connection.release(self._room)

    async def _try_fetch(self, max_events: int) -> int:
        """Returns how much room is lacking. The page is then let go, to be read again."""
        poll = self._kind(self._filter, self.cursor, max_events, 0, self._repairs, self._until)
        page = await self._pages.poll(poll)
        slices = decode_slices(page.slices)
        events = max(map(_count, slices), default=0)
        decoded = _SPLIT_EVENT_BYTES * events + _DECODED_EVENT_BYTES * min(events, _DECODED_AT_ONCE)
        size = _COPIES * len(page.slices) + decoded
        if not self._connection.try_hold(self._room, size):
            return size
        self._slices, self._page_cursor = slices, page.cursor
        self._repairs, self.truncated = page.repairs, page.truncated
        return 0

    def _events(self) -> Iterator[Event]:
        for whole in self._slices:
            for part in _parts(whole):
                yield from part.events(parse=False)

    def _finish_page(self) -> None:
        self.cursor, self._slices = self._page_cursor, []


def _count(part: Slice) -> int:
    return len(part.offsets or split_array(decode_node_payload(part.payload).data))


def _parts(whole: Slice) -> Iterator[Slice]:
    offsets = whole.offsets or range(_count(whole))
    if len(offsets) <= _DECODED_AT_ONCE:
        yield whole
        return
    payload = decode_node_payload(whole.payload)
    data = split_array(payload.data)
    for first in range(0, len(offsets), _DECODED_AT_ONCE):
        end = min(first + _DECODED_AT_ONCE, len(offsets))
        selected = finish(select(payload, data, range(first, end)))
        yield replace(whole, payload=selected, offsets=offsets[first:end])
