"""Makes runs, and checks that each expands to exactly the entries that went in."""

from collections.abc import Iterable, Iterator
from itertools import accumulate, chain, groupby, pairwise, repeat
from typing import Any

import msgspec
from msgspec import structs

from .batch import PLAIN, Batch, Entry, Run
from .columns import MALFORMED, NodePayload, decode_node_payload
from .compression import compress
from .limits import KIB
from .payload import ABSENT, column_of
from .run import ATTRIBUTES, POSITIONED, BadRunError, BatchColumns, NodeTable, OpenRun, is_small
from .stamps import TICKS_PER_MS
from .table import MAX_TABLE_EVENTS

_RUN_BYTES = 384 * KIB
_SMALL_BYTES, _SMALL_EVENTS = 64 * KIB, 200
"""A batch with more is no better off in a table."""

_encode = msgspec.msgpack.Encoder().encode

_Small = tuple[Entry, NodePayload]


class RunMaker:
    """Takes entries and runs in journal order, and gives runs as they fill."""

    def __init__(self) -> None:
        self._small: list[_Small] = []
        self._events = self._weight = self._seq = 0

    def add(self, entry: Entry) -> list[Run]:
        payload, weight = _opened(entry)
        if payload is None:
            return [*self.flush(), _whole(entry)]
        return self._take(entry.seq, [(entry, payload)], weight)

    def add_run(self, run: Run) -> list[Run]:
        """Small tables are joined. None is ever split, so the index can go on pointing into it."""
        if not is_small(run):
            return [*self.flush(), run]
        try:
            entries = OpenRun(run).entries()
        except BadRunError:  # It stays what it was, for whoever reads it to report.
            return [*self.flush(), run]
        return self.add_rest(run, entries)

    def add_rest(self, run: Run, entries: list[Entry]) -> list[Run]:
        """Takes some of a table's entries in its place. The run that gets them starts no later."""
        opened = [(entry, *_opened(entry)) for entry in entries]
        small = [(entry, payload) for entry, payload, _ in opened if payload]
        if len(small) < len(opened):
            return [*self.flush(), run]
        return self._take(run.seq, small, sum(weight for _, _, weight in opened))

    def _take(self, seq: int, small: list[_Small], weight: int) -> list[Run]:
        events, runs = sum([entry.batch.count for entry, _ in small]), []
        if self._events + events > MAX_TABLE_EVENTS or self._weight + weight > _RUN_BYTES:
            runs = self.flush()
        self._seq = self._seq if self._small else seq
        self._small += small
        self._events, self._weight = self._events + events, self._weight + weight
        return runs

    def flush(self) -> list[Run]:
        small, self._small, self._events, self._weight = self._small, [], 0, 0
        return _tabled(self._seq, small) if small else []


def _opened(entry: Entry) -> tuple[NodePayload | None, int]:
    """Its payload if it belongs in a table, and at most how many bytes it takes there."""
    batch = entry.batch
    weight = batch.size + 20 * len(entry.left_out)
    if batch.codec != PLAIN or batch.count > _SMALL_EVENTS or weight > _SMALL_BYTES:
        return None, weight
    try:
        payload: NodePayload = decode_node_payload(batch.payload)
    except MALFORMED:
        return None, weight
    columns = payload.columns()
    if not {*map(len, columns)} <= {1, batch.count} or (
        payload.position != ABSENT and None in payload.position
    ):
        return None, weight
    if batch.count > 1:
        shared = [column for column in columns if len(column) == 1]
        row = _encode((batch.channel, batch.origin_name, payload.token, entry.epoch, shared))
        weight += len(row) * batch.count
    return (payload if weight <= _SMALL_BYTES else None), weight


def _whole(entry: Entry) -> Run:
    events = compress(_encode(structs.replace(entry, id_digests=b"")))
    return Run(entry.seq, entry.batch.count, events, b"", entry.id_digests)


def _tabled(seq: int, small: list[_Small]) -> list[Run]:
    """Checks the invariant, and takes out the entries that break it."""
    entries, run = [entry for entry, _ in small], _table(seq, small)
    try:
        expanded = OpenRun(run).entries()
    except BadRunError:
        return list(map(_whole, entries))
    if expanded == entries:
        return [run]
    runs: list[Run] = []
    for is_exact, pairs in groupby(zip(small, expanded), lambda pair: pair[0][0] == pair[1]):
        part = [one for one, _ in pairs]
        runs += _tabled(part[0][0].seq, part) if is_exact else [_whole(entry) for entry, _ in part]
    return runs


def _table(seq: int, small: list[_Small]) -> Run:
    entries, payloads = [entry for entry, _ in small], [payload for _, payload in small]
    batches = [entry.batch for entry in entries]
    counts = tuple([batch.count for batch in batches])
    total, starts = sum(counts), accumulate(counts, initial=0)

    def repeated(values: list[Any]) -> tuple[Any, ...]:
        return column_of(values if total == len(values) else [*chain(*map(repeat, values, counts))])

    def joined(columns: Iterable[tuple[Any, ...]]) -> tuple[Any, ...]:
        if total > len(counts):
            columns = (c if len(c) == count else c * count for c, count in zip(columns, counts))
        return column_of(list(chain.from_iterable(columns)))

    positions = (
        tuple(range(n)) if p.position == ABSENT else p.position for p, n in zip(payloads, counts)
    )
    table = NodeTable(
        channel=repeated([batch.channel for batch in batches]),
        hidden=tuple(at + offset for entry, at in zip(entries, starts) for offset in entry.hidden),
        epoch=repeated([entry.epoch for entry in entries]),
        origin_name=repeated([batch.origin_name for batch in batches]),
        token=repeated([payload.token for payload in payloads]),
        position=joined(positions),
        data=b"[%b]" % b",".join([payload.data.strip()[1:-1] for payload in payloads]),
        **{name: joined([getattr(p, name) for p in payloads]) for name in ATTRIBUTES},
    )
    leads, ends = _leads(entries), [seq, *(entry.seq + entry.batch.count for entry in entries)]
    rest = BatchColumns(
        counts,
        column_of(list(map(_shape, payloads, counts))),
        column_of([batch.origin_id for batch in batches]),
        column_of(list(_skipped(batches))),
        _differences([entry.arrival_ms for entry in entries]),
        column_of([entry.publisher for entry in entries]),
        _differences(leads) if leads else ABSENT,
        column_of([entry.is_late for entry in entries]),
        column_of([entry.seq - end for entry, end in zip(entries, ends)]),
        {} if leads else {n: batch.extras for n, batch in enumerate(batches) if batch.extras},
        {number: entry.left_out for number, entry in enumerate(entries) if entry.left_out},
    )
    digests = b"".join([entry.id_digests for entry in entries])
    gaps = ends[-1] - seq - total
    return Run(seq, total, compress(_encode(table)), compress(_encode(rest)), digests, gaps=gaps)


def _leads(entries: list[Entry]) -> list[int]:
    """Nearly every batch has a stamp as its only extra, and that is close to its arrival."""
    stamps = [len(entry.batch.extras) == 1 and entry.batch.stamp for entry in entries]
    if not all(stamps):
        return []
    return [stamp - entry.arrival_ms * TICKS_PER_MS for stamp, entry in zip(stamps, entries)]


def _differences(values: list[int]) -> tuple[Any, ...]:
    return column_of([later - earlier for earlier, later in pairwise([0, *values])])


def _shape(payload: NodePayload, count: int) -> int:
    shape = 0 if payload.position == ABSENT else POSITIONED
    if count > 1:
        shape |= sum(1 << n for n, column in enumerate(payload.columns()[:-1]) if len(column) > 1)
    return shape


def _skipped(batches: list[Batch]) -> Iterator[int]:
    following: dict[tuple[str, int], int] = {}
    for batch in batches:
        yield batch.first - following.get(key := (batch.channel, batch.origin_id), 0)
        following[key] = batch.first + batch.count
