"""Pages of events and of batches. The broker's window and the reader fill them alike."""

from collections.abc import Iterable, Sequence
from itertools import cycle, repeat
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct

from .batch import Batch, Entry, Run
from .columns import Selector, check_codec
from .cursor import Cursor, format_cursors
from .data import decode_data, split_array
from .event import Event
from .filter import Filter
from .limits import KIB, MIB
from .payload import ABSENT, Payload, decode_payload, each
from .ranges import Inventory
from .table import decode_table

if TYPE_CHECKING:
    from .run import Block, OpenRun
from .steps import STEP_BYTES, Steps

PAGE_BYTES = MIB
SMALL_PAGE_BYTES = 16 * KIB
"""A page up to this size is always sent. A larger one needs room in the sockets."""
NO_ITEMS = msgspec.msgpack.encode([])

_ENTRIES_PER_STEP = 100


class Slice(Struct, array_like=True, omit_defaults=True, gc=False):
    """The events of one batch that a reader asked for."""

    channel: str
    origin_name: str
    seq: int
    epoch: int
    payload: bytes
    offsets: Sequence[int] | None = None
    """Where the payload's events stand in the batch, if they are not all of it."""
    is_table: bool = False
    """A table holds many batches, and names their channels, origins and epochs itself."""

    def events(self, parse: bool) -> list[Event]:
        """Unless told to `parse`, JSON data stays `Raw`, exactly as it was written."""
        if self.is_table:
            return decode_table(self.payload).events(self.seq, self.offsets, parse)
        payload = decode_payload(self.payload)
        data: list[Any] = decode_data(payload.data) if parse else split_array(payload.data)
        count = len(data)
        if payload.binary != ABSENT:
            data = [json if raw is None else raw for json, raw in zip(data, cycle(payload.binary))]
        if count == 1:
            return [self._only_event(payload, data[0])]
        return list(
            map(
                Event,
                data,
                payload.ids(count),
                cycle([source or self.origin_name for source in payload.source]),
                cycle(payload.type),
                cycle(payload.subject),
                cycle(payload.time),
                cycle(payload.datacontenttype),
                [dict(given) if given else {} for given in each(payload.extensions, count)],
                repeat(self.channel),
                format_cursors(self.epoch, self.seq, self.offsets or range(count)),
                repeat(self.origin_name),
            )
        )

    def _only_event(self, payload: Payload, data: object) -> Event:
        """Setting up the columns would take several times as long as this."""
        return Event(
            data,
            payload.id[0] or f"{payload.token}-{payload.position[0] or 0}",
            payload.source[0] or self.origin_name,
            payload.type[0],
            payload.subject[0],
            payload.time[0],
            payload.datacontenttype[0],
            payload.extensions[0] or {},
            self.channel,
            str(Cursor(self.seq + self.offsets[0] if self.offsets else self.seq, self.epoch)),
            self.origin_name,
        )


decode_slices = msgspec.msgpack.Decoder(list[Slice]).decode
decode_inventory = msgspec.msgpack.Decoder(Inventory).decode
decode_batches = msgspec.msgpack.Decoder(list[Batch]).decode
_encode = msgspec.msgpack.Encoder().encode


class EventPager:
    """Takes entries in journal order until the page is full. It always has room for one."""

    def __init__(self, filter: Filter, after: int, max_events: int, selector: Selector) -> None:
        self.position = after
        self.items: list[Slice] = []
        self._filter, self._selector = filter, selector
        self._takes_all = not filter.types and filter.subject is None
        self._events_left = max_events
        self._bytes_left = PAGE_BYTES

    def __bool__(self) -> bool:
        return bool(self.items)

    def offer(self, entry: Entry) -> Steps[bool]:
        """False if `entry` has events for this reader, and they must wait for the next page."""
        batch = entry.batch
        if not self._filter.covers(batch.channel):
            return True
        offsets: Sequence[int] = range(batch.count)
        if not self._takes_all or entry.hidden or entry.seq <= self.position:
            offsets = yield from self._in_entry(entry)
        if not offsets:
            return True
        if self.items and (self._events_left <= 0 or self._bytes_left <= 0):
            return False
        check_codec(batch)
        item = Slice(batch.channel, batch.origin_name, entry.seq, entry.epoch, batch.payload)
        if len(offsets) < batch.count:
            item.payload = yield from self._selector.columns(entry).select(offsets)
            item.offsets = list(offsets)
        self.items.append(item)
        self._events_left -= len(offsets)
        self._bytes_left -= len(item.payload)
        return True

    def offer_run(self, table: "OpenRun", until: int) -> Steps[bool]:
        """Like `offer`, and moves the position. A table that is wanted whole goes as it is."""
        run = table.run
        if not table.is_table:
            return (yield from fill(self, table.entries()))
        if self.items and (self._events_left <= 0 or self._bytes_left <= 0):
            return False
        offsets = yield from self._in_table(table, until)
        if len(offsets) == run.count and not run.gaps:
            self.items.append(Slice("", "", run.seq, 0, table.encoded, None, True))
        elif offsets:
            places = [table.seqs[at] - run.seq for at in offsets] if run.gaps else list(offsets)
            self.items.append(Slice("", "", run.seq, 0, table.select(offsets), places, True))
        self._events_left -= len(offsets)
        self._bytes_left -= len(self.items[-1].payload) if offsets else 0
        self.position = min(run.last, until)
        return True

    def _in_entry(self, entry: Entry) -> Steps[Sequence[int]]:
        return self._selector.offsets(entry, self._filter, self.position)

    def _in_table(self, table: "OpenRun", until: int) -> Steps[Sequence[int]]:
        return table.offsets(self._filter, self.position, until)

    def encode(self) -> bytes:
        return _encode(self.items)


class BatchPager:
    """Like `EventPager`, for the whole batches that a peer wants."""

    def __init__(
        self, wanted: Inventory, after: int, max_bytes: int, offered: Inventory | None = None
    ) -> None:
        """With `offered` it fills a push, which has no room for a batch that is too large."""
        self.position = after
        self.items: list[Batch] = []
        self.runs: list[Run] = []
        """They come before the items."""
        self.between: list[tuple[int, str, int, int, int]] = []
        self._wanted, self._offered = wanted, offered
        self._bytes_left = max_bytes

    def __bool__(self) -> bool:
        return bool(self.items or self.runs)

    def offer(self, entry: Entry) -> Steps[bool]:
        batch = entry.batch
        if self._wanted.has_any(*batch.span):
            size = batch.size
            if size > self._bytes_left and (self or self._offered is not None):
                return False
            self.items.append(batch)
            self._bytes_left -= size
            if size > STEP_BYTES:
                yield
        elif self._offered and self._offered.has_any(*batch.span):
            self.between.append((len(self.items), *batch.span))
        return True

    def offer_run(self, opened: "OpenRun", until: int) -> Steps[bool]:
        """A run that is wanted whole goes as it is stored."""
        run = opened.run
        is_within = self.position < run.seq and run.last <= until
        if not (is_within and all(map(self._wanted.has_all, opened.held()))):
            return (yield from fill(self, opened.between(self.position, until)))
        size = opened.size()
        if self.items or (self.runs and size > self._bytes_left):
            return False
        self.runs.append(msgspec.structs.replace(run, id_digests=b""))
        self.position, self._bytes_left = run.last, self._bytes_left - size
        return True

    def encode(self) -> bytes:
        return _encode(self.items)


Pager = EventPager | BatchPager


def fill(pager: Pager, entries: Iterable[Entry]) -> Steps[bool]:
    """Returns False if the page is full before `entries` end."""
    for number, entry in enumerate(entries, 1):
        if not (yield from pager.offer(entry)):
            return False
        pager.position = entry.seq + entry.batch.count - 1
        if number % _ENTRIES_PER_STEP == 0:
            yield
    return True


def offer_block(pager: Pager, block: "Block", until: int, takes_runs: bool) -> Steps[bool]:
    """Like `fill`."""
    if isinstance(block, list):
        return fill(pager, block)
    if takes_runs:
        return pager.offer_run(block, until)
    return fill(pager, block.between(pager.position, until))
