"""The events of many batches, in columns. A reader makes events straight from one."""

from collections.abc import Sequence
from itertools import cycle
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from .cursor import format_cursors
from .data import decode_data, split_array
from .event import Event, Extensions
from .limits import MIB
from .payload import ABSENT, each

MAX_TABLE_EVENTS = 1000
MAX_TABLE_BYTES = MIB

T = TypeVar("T")
Column = Annotated[tuple[T, ...], Meta(max_length=MAX_TABLE_EVENTS)]


class Table(Struct, array_like=True, gc=False):
    """As in a payload, a column has one value for each event, or a single one for all."""

    channel: Column[str]
    type: Column[str]
    subject: Column[str | None]
    hidden: Column[int]
    """Offsets, and no column: events that are kept only for relay. A page has none."""
    epoch: Column[int]
    origin_name: Column[str]
    token: Column[str]
    position: Column[int]
    """Where each event stood in its publish."""
    time: Column[str]
    id: Column[str | None]
    source: Column[str | None]
    datacontenttype: Column[str | None]
    extensions: Column[Extensions | None]
    binary: Column[bytes | None]
    data: bytes

    def events(self, seq: int, offsets: Sequence[int] | None, parse: bool) -> list[Event]:
        """`offsets` from `seq` say where the events stand, unless they follow one another."""
        data: list[Any] = decode_data(self.data) if parse else split_array(self.data)
        count = len(data)
        if self.binary != ABSENT:
            data = [json if raw is None else raw for json, raw in zip(data, cycle(self.binary))]
        endings = cycle([f"-{position}" for position in self.position])
        ids = [token + ending for token, ending in zip(each(self.token, count), endings)]
        if self.id != ABSENT:
            ids = [given or generated for generated, given in zip(ids, cycle(self.id))]
        width = max(len(self.source), len(self.origin_name))
        names = zip(each(self.source, width), cycle(self.origin_name))
        return list(
            map(
                Event,
                data,
                ids,
                cycle([source or origin_name for source, origin_name in names]),
                cycle(self.type),
                cycle(self.subject),
                cycle(self.time),
                cycle(self.datacontenttype),
                [dict(given) if given else {} for given in each(self.extensions, count)],
                cycle(self.channel),
                self._cursors(seq, offsets or range(count)),
                cycle(self.origin_name),
            )
        )

    def _cursors(self, seq: int, offsets: Sequence[int]) -> list[str]:
        if len(self.epoch) == 1:
            return format_cursors(self.epoch[0], seq, offsets)
        return [format_cursors(epoch, seq, [at])[0] for epoch, at in zip(self.epoch, offsets)]


decode_table = msgspec.msgpack.Decoder(Table).decode
