"""Runs: entries that follow one another, compressed together.

Invariant: a run expands to exactly the entries that went in. Small batches go into a table, which
is what compresses them. A large one is in columns already, and is a run by itself, as is any that a
table would not give back byte for byte.

A run may come from a damaged disk, so nothing in it is believed before it is checked.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate, cycle, pairwise, repeat
from operator import add, mul
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct, structs

from .batch import Batch, Entry, Fetched, Run, Stored
from .columns import MALFORMED, NodePayload, labels_of, matching_types
from .compression import decompress
from .data import split_array
from .filter import Filter
from .id_digests import DIGEST_BYTES, seq_at
from .limits import KIB, MAX_BATCH_EVENTS, MAX_MESSAGE_BYTES, MAX_NUMBER
from .nesting import has_more_items
from .payload import ABSENT, each
from .ranges import Inventory
from .stamps import TICKS_PER_MS, stamped
from .steps import Steps, finish
from .table import MAX_TABLE_BYTES, MAX_TABLE_EVENTS, Column, Table

T = TypeVar("T")

_SMALL_RUN_BYTES = 16 * KIB
_BATCH_BYTES = 100
"""What a batch takes beside its share of a table."""
_FEW_COMMAS = 64 * KIB
"""Data that has no more is split in little memory, however many items it turns out to have."""
ATTRIBUTES = NodePayload.__struct_fields__[2:-1]
"""A payload's columns but for `position`. Bit N of a shape says that the Nth was not shared."""
POSITIONED = 1 << len(ATTRIBUTES)
_LOCAL_COLUMNS = slice(3, 5)
"""A table's `hidden` and `epoch`."""
_SINGLE_BYTES = 1 + 4 + len(ATTRIBUTES) + 2
"""In the payload of one event: its header, its data's with the brackets, each column's, and
`position`."""
_LONGER_HEADERS = (253, 1), (65_533, 2)
"""Data that is longer than this takes so many bytes more."""


class BadRunError(ValueError):
    """A run is not what it says that it is."""

    @property
    def fault(self) -> str:
        return f"a run is malformed ({self!s:.200})"


def is_small(run: Run) -> bool:
    """Whether it is a table that a merge would join with its neighbours."""
    is_short = run.count <= MAX_TABLE_EVENTS // 2 and len(run.events) <= _SMALL_RUN_BYTES
    return bool(run.batches) and is_short


class BatchColumns(Struct, array_like=True, gc=False):
    """Columns with a value for each batch of a table, or a single one for all."""

    count: Column[int]
    """Never a single one for all."""
    shape: Column[int]
    origin_id: Column[int]
    skipped: Column[int]
    """Its first number, less the one after the last of its channel and origin in this run."""
    arrival_ms: Column[int]
    """Less that of the batch before."""
    publisher: Column[str | None]
    lead: Column[int | None]
    """How far its stamp is ahead of its arrival, less that of the batch before. A single None
    unless each batch has a stamp and no other extras."""
    is_late: Column[bool]
    gap: Column[int]
    """How many sequence numbers just before it were dropped."""
    extras: dict[int, dict[str, bytes]]
    left_out: dict[int, dict[int, int]]


class NodeTable(Table):
    extensions: Column[Raw]  # type: ignore[assignment]


class _Labels(Struct, array_like=True, gc=False):
    """The start of a table."""

    channel: Column[str]
    type: Column[str]
    subject: Column[str | None]
    hidden: Column[int]


_encode = msgspec.msgpack.Encoder().encode
_encode_json = msgspec.json.Encoder().encode
_decode_entry = msgspec.msgpack.Decoder(Entry).decode
_decode_columns = msgspec.msgpack.Decoder(Column[Raw]).decode
_decode_labels = msgspec.msgpack.Decoder(_Labels).decode
_decode_table = msgspec.msgpack.Decoder(NodeTable).decode
_decode_batches = msgspec.msgpack.Decoder(BatchColumns).decode


@contextmanager
def _checking() -> Iterator[None]:
    try:
        yield
    except (ValueError, OverflowError, *MALFORMED) as error:
        raise BadRunError(str(error)) from None


def _require(condition: object, what: str) -> None:
    if not condition:
        raise BadRunError(what)


class OpenRun:
    """Decodes no more than is asked for. Anything may raise `BadRunError`."""

    def __init__(self, run: Run) -> None:
        self.run, self.is_table = run, bool(run.batches)
        most = MAX_TABLE_EVENTS if self.is_table else MAX_BATCH_EVENTS
        _require(0 < run.count <= most, "it has too many events, or none")
        _require(0 < run.seq <= MAX_NUMBER and run.gaps >= 0, "a number is out of range")
        _require(len(run.id_digests) <= run.count * DIGEST_BYTES, "it has too many digests")
        _require(len(run.id_digests) % DIGEST_BYTES == 0, "it has part of a digest")

    @cached_property
    def encoded(self) -> bytes:
        with _checking():
            encoded = decompress(self.run.events, MAX_TABLE_BYTES)
            if self.run.arrived is None:
                return encoded
            columns: list[object] = [*_decode_columns(encoded)]
        columns[_LOCAL_COLUMNS] = (), self.run.arrived[:1]
        return _encode(columns)

    @cached_property
    def labels(self) -> _Labels:
        with _checking():
            labels: _Labels = _decode_labels(self.encoded)
        _check_lengths((labels.channel, labels.type, labels.subject), self.run.count)
        _require(all(0 <= at < self.run.count for at in labels.hidden), "it hides too much")
        return labels

    @cached_property
    def table(self) -> NodeTable:
        _ = self.labels
        with _checking():
            table: NodeTable = _decode_table(self.encoded)
        _check_lengths(structs.astuple(table)[4:-1], self.run.count)
        return table

    @cached_property
    def _data(self) -> list[Raw]:
        text, count = self.table.data, self.run.count
        is_long = text.count(b",") > _FEW_COMMAS and finish(has_more_items(text, count))
        with _checking():
            data: list[Raw] = [] if is_long else split_array(text)
        _require(len(data) == count, "it does not hold the events that it announces")
        return data

    @cached_property
    def _stored_batches(self) -> BatchColumns:
        with _checking():
            batches: BatchColumns = _decode_batches(decompress(self.run.batches, MAX_TABLE_BYTES))
        counts = batches.count
        _require(sum(counts) == self.run.count and min(counts) > 0, "its batches do not add up")
        _check_lengths(structs.astuple(batches)[1:-2], len(counts))
        return batches

    @cached_property
    def batches(self) -> BatchColumns:
        batches = self._stored_batches
        if arrived := self.run.arrived:
            batches = structs.replace(batches, publisher=ABSENT, gap=(0,), left_out={})
            batches.arrival_ms = (arrived[1], *repeat(0, len(batches.count) - 1))
            batches.is_late = (self.run.is_late,)
        return batches

    @cached_property
    def stamps(self) -> Sequence[int]:
        """Of a table: each batch's, or none at all if they are in `extras`."""
        batches = self._stored_batches
        if None in batches.lead:
            return ()
        count = len(batches.count)
        ticks = map(mul, each(batches.arrival_ms, count), repeat(TICKS_PER_MS))
        stamps: list[int] = list(accumulate(map(add, ticks, cycle(batches.lead))))
        _require(min(stamps) > 0 and max(stamps) <= MAX_NUMBER, "a stamp is out of range")
        return stamps

    @cached_property
    def seqs(self) -> Sequence[int]:
        """Of a table: each event's sequence number."""
        run = self.run
        if not run.gaps:
            return range(run.seq, run.last + 1)
        counts, seqs = self.batches.count, list[int]()
        gaps = tuple(each(self.batches.gap, len(counts)))
        _require(min(gaps) >= 0 and sum(gaps) == run.gaps, "its gaps do not add up")
        for count, end in zip(counts, accumulate(map(add, counts, gaps))):
            seqs += range(run.seq + end - count, run.seq + end)
        return seqs

    def offsets(
        self, filter: Filter, after: int, until: int, with_hidden: bool = False
    ) -> Steps[Sequence[int]]:
        """Of a table: the events between two sequence numbers that `filter` selects."""
        labels, seqs = self.labels, self.seqs
        offsets: Sequence[int] = range(bisect_right(seqs, after), bisect_right(seqs, until))
        if filter.subject is not None:
            offsets = _having(labels.subject, {filter.subject}, offsets)
        if offsets:
            channels = {channel for channel in set(labels.channel) if filter.covers(channel)}
            offsets = _having(labels.channel, channels, offsets)
        if offsets and filter.types:
            types = yield from matching_types(filter, set(labels.type))
            offsets = _having(labels.type, types, offsets)
        if not with_hidden and (hidden := set(labels.hidden)):
            offsets = [offset for offset in offsets if offset not in hidden]
        return offsets

    def select(self, offsets: Sequence[int]) -> bytes:
        """An encoded table of only the events at `offsets`."""
        table, data = structs.replace(self.table, hidden=()), self._data
        columns: list[Any] = [
            column if len(column) <= 1 else [column[at] for at in offsets]
            for column in structs.astuple(table)[:-1]
        ]
        return _encode([*columns, _encode_json([data[at] for at in offsets])])

    def spans(self) -> Iterator[tuple[str, int, int, int]]:
        """Of a table: each batch's channel, origin, and range of numbers."""
        batches, channels = self.batches, self.labels.channel
        following: dict[tuple[str, int], int] = {}
        starts = accumulate(batches.count, initial=0)
        for count, at, origin_id, skipped in zip(
            batches.count, starts, cycle(batches.origin_id), cycle(batches.skipped)
        ):
            key = channels[at % len(channels)], origin_id
            first = following.get(key, 0) + skipped
            _require(0 < first <= MAX_NUMBER, "a number is out of range")
            following[key] = first + count
            yield *key, first, first + count

    def held(self) -> Inventory:
        return self._held

    @cached_property
    def _held(self) -> Inventory:
        if not self.is_table:
            return Inventory.of([self.only_entry.batch.span])
        batches = self.batches
        is_unbroken = len(batches.skipped) > 1 and not any(batches.skipped[1:])
        if is_unbroken and len(self.labels.channel) == len(batches.origin_id) == 1:
            channel, origin_id, first, _ = next(self.spans())
            return Inventory.of([(channel, origin_id, first, first + self.run.count)])
        return Inventory.of(self.spans())

    def size(self) -> int:
        """About as many bytes as its batches take."""
        if not self.is_table:
            return self.only_entry.batch.size
        return len(self.encoded) + _BATCH_BYTES * len(self.batches.count)

    @cached_property
    def only_entry(self) -> Entry:
        """Of a run that is no table."""
        run = self.run
        with _checking():
            entry: Entry = _decode_entry(decompress(run.events, MAX_MESSAGE_BYTES))
        if run.arrived:
            entry = Entry(run.seq, *run.arrived, entry.batch, is_late=run.is_late)
        _require((entry.seq, entry.last) == (run.seq, run.last), "it holds other events")
        entry.id_digests = run.id_digests
        return entry

    @property
    def tokens(self) -> Sequence[str]:
        return self.table.token if self.is_table else (labels_of(self.only_entry.batch).token,)

    def entries(self) -> list[Entry]:
        if not self.is_table:
            return [self.only_entry]
        seqs, table, batches = self.seqs, self.table, self.batches
        starts = list(accumulate(batches.count, initial=0))
        arrivals = list(accumulate(each(batches.arrival_ms, len(batches.count))))
        _require(max(map(abs, arrivals)) < MAX_NUMBER, "a time is out of range")
        entries = [
            Entry(
                seqs[at],
                epoch,
                arrival_ms,
                Batch(channel, origin_id, origin_name, first, stop - first, payload),
                publisher=publisher,
            )
            for at, (
                channel,
                origin_id,
                first,
                stop,
            ), payload, arrival_ms, publisher, epoch, origin_name in zip(
                starts,
                self.spans(),
                self._payloads(starts),
                arrivals,
                cycle(batches.publisher),
                _picked(table.epoch, starts),
                _picked(table.origin_name, starts),
            )
        ]
        for entry, stamp in zip(entries, self.stamps):
            entry.batch.extras = stamped(stamp)
        self._add_the_rare(entries)
        return entries

    def payload_bytes(self, offsets: Sequence[int]) -> int:
        """Of a table of single events: what `entries` would give these, without making them."""
        count, size = len(offsets), 0
        for column in (self.table.token, *self.attributes()):
            size += (
                _item_bytes(column) * count
                if len(column) == 1
                else _item_bytes(pick(column, offsets))
            )
        lengths = sorted(map(len, pick(self._data, offsets)))
        longer = sum(more * (count - bisect_right(lengths, most)) for most, more in _LONGER_HEADERS)
        return size + sum(lengths) + longer + count * _SINGLE_BYTES

    def between(self, after: int, until: int) -> list[Entry]:
        """The entries that end after one sequence number and start by the other."""
        return [entry for entry in self.entries() if entry.last > after and entry.seq <= until]

    def attributes(self) -> list[Any]:
        """Of a table: its columns in the order of a payload's."""
        columns = [getattr(self.table, name) for name in ATTRIBUTES]
        # A shared value may be copied for every event, so a small run could ask for gigabytes.
        shared = _encode([column for column in (self.table.token, *columns) if len(column) == 1])
        _require(len(shared) * self.run.count <= 2 * MAX_TABLE_BYTES, "it is too large")
        return columns

    def _payloads(self, starts: list[int]) -> Iterable[bytes]:
        table, data, count, columns = self.table, self._data, self.run.count, self.attributes()
        tokens, shapes = _picked(table.token, starts), self.batches.shape
        if shapes == (0,) and len(starts) > count:  # All are single events.
            texts = [b"[%b]" % text for text in data]
            rows = zip(tokens, texts, *(zip(cycle(column)) for column in columns), repeat(ABSENT))
            return map(_encode, rows)
        columns = [tuple(each(column, count)) for column in (*columns, table.position)]
        payloads = []
        for (start, stop), token, shape in zip(pairwise(starts), tokens, cycle(shapes)):
            own = [c[start : stop if shape >> n & 1 else start + 1] for n, c in enumerate(columns)]
            if not shape & POSITIONED:
                own[-1] = ABSENT
            payloads.append(_encode((token, _encode_json(data[start:stop]), *own)))
        return payloads

    def _add_the_rare(self, entries: list[Entry]) -> None:
        digests, batches, seqs = self.run.id_digests, self.batches, self.seqs
        if digests or self.labels.hidden:
            owners = {seq: entry for entry in entries for seq in range(entry.seq, entry.last + 1)}
            for at in range(0, len(digests), DIGEST_BYTES):
                _require(seq_at(digests, at) in owners, "it has another run's digest")
                owners[seq_at(digests, at)].id_digests += digests[at : at + DIGEST_BYTES]
            for seq in (seqs[offset] for offset in self.labels.hidden):
                owners[seq].hidden += (seq - owners[seq].seq,)
        if batches.extras or batches.left_out or any(batches.is_late):
            for (number, entry), is_late in zip(enumerate(entries), cycle(batches.is_late)):
                entry.batch.extras = batches.extras.get(number, entry.batch.extras)
                entry.left_out, entry.is_late = batches.left_out.get(number, {}), is_late


Block = list[Entry] | OpenRun


def opened(stored: Stored) -> Entry | OpenRun:
    """A run that is no table is just an entry."""
    if isinstance(stored, Entry):
        return stored
    return run if (run := OpenRun(stored.run)).is_table else run.only_entry


def blocks_of(stored: Iterable[Stored]) -> Iterator[Block]:
    """There is at least one, which may be empty."""
    entries: list[Entry] = []
    for one in stored:
        if isinstance(one, Entry):
            entries.append(one)
        else:
            yield from (entries, OpenRun(one.run)) if entries else (OpenRun(one.run),)
            entries = []
    yield entries


def _check_lengths(columns: Iterable[Sequence[object]], count: int) -> None:
    _require({*map(len, columns)} <= {1, count}, "its columns differ in length")


def pick(values: Sequence[T], offsets: Sequence[int]) -> Sequence[T]:
    """`offsets` rise."""
    return values if len(offsets) == len(values) else [values[at] for at in offsets]


def _item_bytes(values: Sequence[object]) -> int:
    """Encoded, less the header of their array. A None takes one byte."""
    return len(_encode(values)) - len(_encode(ABSENT * len(values))) + len(values)


def _picked(column: tuple[Any, ...], starts: list[int]) -> Iterable[Any]:
    """A table's column, with one value for each batch."""
    return (
        cycle(column) if len(column) in (1, len(starts) - 1) else [column[at] for at in starts[:-1]]
    )


def _having(column: tuple[Any, ...], wanted: set[str], offsets: Sequence[int]) -> Sequence[int]:
    if wanted.isdisjoint(column):
        return ()
    return offsets if wanted.issuperset(column) else [at for at in offsets if column[at] in wanted]


def batches_in(one: Fetched) -> list[Batch]:
    return [one] if isinstance(one, Batch) else [own.batch for own in OpenRun(one.run).entries()]
