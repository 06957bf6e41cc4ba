"""A payload as a node sees it: decoded no further than is needed, and once for all its readers."""

import sys
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import chain
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct

from .batch import PLAIN, Batch, Entry
from .data import split_array
from .errors import UnsupportedError
from .filter import Filter, matches_any
from .payload import ABSENT, Column, Payload
from .steps import STEP_ITEMS, Steps, parts

MALFORMED = (msgspec.DecodeError, UnicodeError, RecursionError)
NO_EXTENSIONS = (Raw(msgspec.msgpack.encode(None)),)

_SHARED_EVENTS = 64
"""A batch of fewer events is decoded again more quickly than it is looked up."""
_SHARED_BATCHES = 2


class NodePayload(Payload):
    """Extensions stay encoded. Decoded, those of one batch could take seconds and gigabytes."""

    extensions: Column[Raw] = NO_EXTENSIONS  # type: ignore[assignment]


class Labels(Struct, array_like=True, gc=False):
    """The start of a payload, which has all that events are found by."""

    token: str
    data: Raw
    type: tuple[str, ...]
    time: Raw
    subject: tuple[str | None, ...] = ABSENT


decode_node_payload = msgspec.msgpack.Decoder(NodePayload).decode
_Finite = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
decode_extensions = msgspec.msgpack.Decoder(dict[str, str | bool | int | _Finite] | None).decode
_decode_labels = msgspec.msgpack.Decoder(Labels).decode
_encode_json = msgspec.json.Encoder().encode


def check_codec(batch: Batch) -> None:
    if batch.codec != PLAIN:
        raise UnsupportedError(
            f"a batch on {batch.channel:.200} has codec {batch.codec}, which this release lacks. "
            "Upgrade tidelog."
        )


def labels_of(batch: Batch) -> Labels:
    check_codec(batch)
    try:
        return _decode_labels(batch.payload)
    except MALFORMED:  # Its checksum held, so this is not damage.
        raise UnsupportedError(
            f"a batch on {batch.channel} was written by a later release. Upgrade tidelog."
        ) from None


def select(payload: Payload, data: Sequence[Raw], offsets: Sequence[int]) -> Steps[bytes]:
    """A payload of only the events at `offsets`, with the ids that they have here."""
    columns: list[Any] = []
    for column in payload.columns():
        columns.append(column if len(column) == 1 else tuple([column[i] for i in offsets]))
        if len(offsets) > STEP_ITEMS:
            yield
    selection = Payload(payload.token, _encode_json([data[i] for i in offsets]), *columns)
    if payload.position == ABSENT:
        selection.position = tuple(offsets)
    return selection.encode()


class _Column:
    """Finds the events that have a value. The first search scans, and the second indexes."""

    def __init__(self, values: tuple[str | None, ...], count: int) -> None:
        self._values, self._count = values, count
        self._index: dict[str | None, list[int]] | None = None
        self._is_searched = False

    def distinct(self) -> Collection[str | None]:
        return set(self._values) if self._index is None else self._index.keys()

    def offsets(self, wanted: set[str]) -> Steps[Sequence[int]]:
        values = self._values
        if len(values) == 1:
            return range(self._count) if values[0] in wanted else ()
        if not self._is_searched:
            self._is_searched = True
            if wanted.isdisjoint(values):
                return ()
            return [offset for offset, value in enumerate(values) if value in wanted]
        if self._index is None:
            index = defaultdict[str | None, list[int]](list)
            for part in parts(range(len(values))):
                for offset in part:
                    index[values[offset]].append(offset)
                yield
            self._index = index
        return sorted(chain.from_iterable(self._index.get(value, ()) for value in wanted))


class Columns:
    def __init__(self, batch: Batch) -> None:
        self._batch, self._labels = batch, labels_of(batch)
        self.subjects = self._labels.subject
        self._by_type = _Column(self._labels.type, batch.count)
        self._by_subject = _Column(self.subjects, batch.count)
        self._whole: tuple[Payload, list[Raw]] | None = None

    def matching(self, filter: Filter) -> Steps[Sequence[int]]:
        """The offsets of the events that have the filter's subject and one of its types."""
        yield
        types = self._labels.type
        if filter.subject is None:
            wanted = yield from matching_types(filter, self._by_type.distinct())
            return (yield from self._by_type.offsets(wanted))
        offsets = yield from self._by_subject.offsets({filter.subject})
        if not (filter.types and offsets):
            return offsets
        if len(types) == 1:
            return offsets if matches_any(filter.types, types[0]) else ()
        wanted = yield from matching_types(filter, {types[offset] for offset in offsets})
        return [offset for offset in offsets if types[offset] in wanted]

    def select(self, offsets: Sequence[int]) -> Steps[bytes]:
        if self._whole is None:
            payload = decode_node_payload(self._batch.payload)
            yield
            self._whole = payload, split_array(payload.data)
        yield
        return (yield from select(*self._whole, offsets))


def matching_types(filter: Filter, types: Collection[Any]) -> Steps[set[str]]:
    if not filter.wildcards():
        return set(filter.types)
    wanted = set()
    for part in parts(list(types), max(1, STEP_ITEMS // filter.cost())):
        wanted.update([type for type in part if matches_any(filter.types, type)])
        yield
    return wanted


class Selector:
    """Picks events out of committed entries. It keeps the last large batches decoded."""

    def __init__(self) -> None:
        self._recent: dict[int, Columns] = {}

    def forget(self) -> None:
        self._recent.clear()

    def columns(self, entry: Entry) -> Columns:
        if entry.batch.count < _SHARED_EVENTS:
            return Columns(entry.batch)
        columns = self._recent.pop(entry.seq, None) or Columns(entry.batch)
        self._recent[entry.seq] = columns
        if len(self._recent) > _SHARED_BATCHES:
            del self._recent[next(iter(self._recent))]
        return columns

    def offsets(self, entry: Entry, filter: Filter, after: int = 0) -> Steps[Sequence[int]]:
        """Of an entry on one of the filter's channels: the events after `after` that it selects."""
        offsets: Sequence[int] = range(entry.batch.count)
        if filter.types or filter.subject is not None:
            offsets = yield from self.columns(entry).matching(filter)
        if after >= entry.seq:
            offsets = offsets[bisect_left(offsets, after + 1 - entry.seq) :]
        if entry.hidden:
            hidden = set(entry.hidden)
            offsets = [offset for offset in offsets if offset not in hidden]
            yield
        return offsets
