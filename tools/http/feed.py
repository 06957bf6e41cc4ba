"""One request's place in the journal, and the page that it is sending.

A page holds whole batches, so only the node knows how large it will be. It is kept only once there
is room for it, and stays encoded until its events are sent.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from ...client.async_driver import AsyncDriver
from ...client.protocol import Conversation
from ...model.columns import decode_node_payload, select
from ...model.cursor import Cursor, drops_known, with_drops
from ...model.data import split_array
from ...model.event import Event
from ...model.paging import Slice, decode_slices
from ...model.steps import finish
from ...transport.messages.client import Events, Locate, Located, Poll
from .connection import Connection
from .limits import READS_AT_ONCE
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

    async def locate(self, request: Locate) -> Located:
        """It waits behind no page: a browser never retries a stream that was refused."""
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
        start: Locate,
        at: Located,
        until: int | None = None,
    ) -> None:
        self._pages, self._connection, self._filter = pages, connection, start.filter
        self._room, self._until = connection.commons.pages, until
        self.cursor, self._repairs = at.cursor, at.repairs
        """After the last event that was handed out."""
        self.truncated = False
        self._slices: list[Slice] = []
        self._page_cursor = at.cursor

    @property
    def next_page(self) -> str:
        """A new request knows nothing else, and a page may end among drops that it knew of."""
        drops = drops_known(self._repairs) if self.truncated else 0
        return with_drops(Cursor.parse(self.cursor), drops)

    async def fetch(self, max_events: int, is_patient: bool = False) -> bool:
        """Whether the next page has events. It waits for room, and never for events."""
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
        poll = Poll(self._filter, self.cursor, max_events, 0, self._repairs, self._until)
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
