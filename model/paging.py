"""Pages of events and of batches. The broker's window and the reader fill them alike."""

from collections.abc import Sequence
from itertools import cycle, repeat
from typing import Any

import msgspec
from msgspec import Struct

from .batch import Batch, Entry
from .cursor import Cursor, format_cursors
from .data import decode_data, split_array
from .event import Event
from .filter import Filter
from .limits import KIB, MIB
from .payload import ABSENT, Payload, decode_payload, each
from .ranges import Inventory

PAGE_BYTES = MIB
SMALL_PAGE_BYTES = 16 * KIB
"""A page up to this size is always sent. A larger one needs room in the sockets."""


class Slice(Struct, array_like=True, omit_defaults=True, gc=False):
    """The events of one batch that a reader asked for."""

    channel: str
    origin_name: str
    seq: int
    epoch: int
    payload: bytes
    offsets: Sequence[int] | None = None
    """Where the payload's events stand in the batch, if they are not all of it."""

    def events(self, parse: bool) -> list[Event]:
        """Unless told to `parse`, JSON data stays `Raw`, exactly as it was written."""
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
decode_batches = msgspec.msgpack.Decoder(list[Batch]).decode
_encode = msgspec.msgpack.Encoder().encode


def matching_offsets(entry: Entry, filter: Filter, after: int = 0) -> Sequence[int]:
    """The offsets in `entry` of the events after `after` that `filter` selects."""
    batch = entry.batch
    if not filter.covers(batch.channel):
        return ()
    offsets: Sequence[int] = range(max(0, after + 1 - entry.seq), batch.count)
    if filter.types or filter.subject is not None:
        offsets = decode_payload(batch.payload).matching(filter, offsets)
    if entry.hidden:
        offsets = sorted(set(offsets).difference(entry.hidden))
    return offsets


class EventPager:
    """Takes entries in journal order until the page is full. It always has room for one."""

    def __init__(self, filter: Filter, after: int, max_events: int) -> None:
        self.position = after
        self.items: list[Slice] = []
        self._filter = filter
        self._events_left = max_events
        self._bytes_left = PAGE_BYTES

    def offer(self, entry: Entry) -> bool:
        """False if `entry` has events for this reader, and they must wait for the next page."""
        batch = entry.batch
        if offsets := matching_offsets(entry, self._filter, self.position):
            if self.items and (self._events_left <= 0 or self._bytes_left <= 0):
                return False
            item = Slice(batch.channel, batch.origin_name, entry.seq, entry.epoch, batch.payload)
            if len(offsets) < batch.count:
                item.payload = decode_payload(batch.payload).select(offsets).encode()
                item.offsets = list(offsets)
            self.items.append(item)
            self._events_left -= len(offsets)
            self._bytes_left -= len(item.payload)
        self.position = entry.seq + batch.count - 1
        return True

    def encode(self) -> bytes:
        return _encode(self.items)


class BatchPager:
    """Like `EventPager`, for the whole batches that a peer wants."""

    def __init__(self, wanted: Inventory, after: int, max_bytes: int) -> None:
        self.position = after
        self.items: list[Batch] = []
        self._wanted = wanted
        self._bytes_left = max_bytes

    def offer(self, entry: Entry) -> bool:
        batch = entry.batch
        if self._wanted.has_any(*batch.span):
            if self.items and batch.size > self._bytes_left:
                return False
            self.items.append(batch)
            self._bytes_left -= batch.size
        self.position = entry.last
        return True

    def encode(self) -> bytes:
        return _encode(self.items)


Pager = EventPager | BatchPager
