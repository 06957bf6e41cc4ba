"""The journal, as the reader sees it: committed entries only, found through the indexes.

A walk yields the entries of one block at a time, and now and then none, so that its caller can turn
to other readers. Nothing here writes to a segment.
"""

from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from msgspec.structs import replace

from ..model.batch import Entry
from ..model.errors import JournalCorruptError
from ..model.filter import Filter
from ..model.state import End
from .disk import Disk
from .mark_and_fence import read_mark
from .tail.blocks import SegmentIndex, load_index, remove_indexes, save_index
from .tail.segment import HEADER_BYTES, Header, Segment, list_segments

_CACHED_INDEXES = 3


class FloorMovedError(Exception):
    """Retention removed what a walk was about to read."""


@dataclass(frozen=True, slots=True)
class Search:
    """Rules out stretches of the journal. What remains must still be filtered."""

    needs: Collection[Collection[str]] = ()
    """A block must have one channel, type, subject or token from each of these."""
    worthwhile: Callable[[SegmentIndex], bool] = lambda index: True
    since_ms: int = 0

    @classmethod
    def of(cls, filters: Collection[Filter]) -> Self:
        """For the events that any of `filters` selects."""
        channels = {filter.channel for filter in filters}
        needs: list[Collection[str]] = []
        if all(filter.subject is not None for filter in filters):
            needs.append({filter.subject or "" for filter in filters})
        if all(filter.types and not filter.wildcards() for filter in filters):
            needs.append({type for filter in filters for type in filter.types})
        if not any("*" in channel for channel in channels):
            return cls(
                [*needs, channels], lambda index: not channels.isdisjoint(index.held.channels)
            )
        if len(filters) > 1:
            return cls(needs)
        (filter,) = filters
        return cls(needs, lambda index: any(map(filter.covers, index.held.channels)))


class Replay:
    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self._headers: dict[int, Header] = {}
        self._indexes: dict[int, SegmentIndex] = {}
        self._building: dict[int, SegmentIndex] = {}
        self._oldest = 0
        self._end = End(0, 0)

    def advance(self, oldest: int, end: End) -> None:
        """Learns the oldest segment kept, and the committed end."""
        self._end = max(self._end, end)
        if oldest > self._oldest:
            self._oldest = oldest
            for cache in (self._headers, self._indexes, self._building):
                for number in [number for number in cache if number < oldest]:
                    del cache[number]
            with suppress(OSError):
                remove_indexes(self._disk, keep=list_segments(self._disk))

    def floor(self) -> int:
        """The last sequence number that retention has removed."""
        return self._header(self._oldest).head

    def forward(self, after: int, until: int, search: Search) -> Iterator[list[Entry]]:
        """The entries that end after sequence number `after` and start by `until`, in order."""
        numbers = self._numbers()
        if after < self.floor():
            raise FloorMovedError
        first = next(n for n in reversed(numbers) if self._header(n).head <= after)
        for number in range(first, numbers.stop):
            for entries in self._walk(number, after, search, backward=False):
                if entries and entries[-1].last >= until:
                    yield [entry for entry in entries if entry.seq <= until]
                    return
                yield entries

    def backward(self, search: Search) -> Iterator[list[Entry]]:
        for number in reversed(self._numbers()):
            for entries in self._walk(number, 0, search, backward=True):
                yield entries[::-1]

    def id_digests(self, until: int) -> Iterator[bytes | None]:
        """Each segment's, newest first, from the one that holds `until`."""
        for number in reversed(self._numbers()):
            if self._header(number).head >= until:
                continue
            with self._open(number) as segment:
                index = yield from self._index(segment, with_digests=True)
            yield bytes(index.id_digests)

    def index_recent(self) -> Iterator[None]:
        """Indexes what was written lately, so that no search has to wait for it."""
        numbers = self._numbers()
        for number in numbers[max(0, min(self._building, default=numbers[-1]) - numbers[0]) :]:
            with self._open(number) as segment:
                yield from self._index(segment)

    def _numbers(self) -> range:
        return range(self._oldest, max(self._oldest, self._end.segment) + 1)

    def _walk(
        self, number: int, after: int, search: Search, backward: bool
    ) -> Iterator[list[Entry]]:
        with self._open(number) as segment:
            indexing = self._index(segment)
            try:
                while True:
                    next(indexing)
                    yield []
            except StopIteration as finished:
                index: SegmentIndex = finished.value
            if not (index.damaged or search.worthwhile(index)):
                yield []
                return
            blocks = index.blocks(after, search.needs)
            for block in reversed(list(blocks)) if backward else blocks:
                if index.arrivals_ms[block] < search.since_ms and block not in index.damaged:
                    continue
                entries = []
                try:
                    for record in segment.records(index.offsets[block], index.offsets[block + 1]):
                        if isinstance(record.body, Entry) and record.body.last > after:
                            entries.append(record.body)
                except JournalCorruptError:
                    if not backward:
                        yield entries  # What lies before the damage is good.
                    raise
                yield entries

    def _index(
        self, segment: Segment, with_digests: bool = False
    ) -> Generator[None, None, SegmentIndex]:
        number = segment.number
        if number >= self._end.segment:
            # Retention can leave only a segment that nothing was committed to yet.
            end = self._end.offset if number == self._end.segment else HEADER_BYTES
            index = self._unfinished(segment)
            yield from index.extend(segment, end)
            return index
        following = self._header(number + 1)
        stamp = segment.salt, following.salt
        cached = self._indexes.pop(number, None)
        sealed = cached if cached and not with_digests else load_index(self._disk, number, stamp)
        if sealed is None:
            sealed = self._unfinished(segment)
            yield from sealed.extend(segment, following.previous_size)
            sealed.stamp = stamp
            if not sealed.damaged:
                save_index(self._disk, number, sealed)
        self._building.pop(number, None)
        # Only a new broker wants the digests, and they are most of an index.
        self._indexes[number] = replace(sealed, id_digests=bytearray())
        if len(self._indexes) > _CACHED_INDEXES:
            del self._indexes[next(iter(self._indexes))]
        return sealed

    def _unfinished(self, segment: Segment) -> SegmentIndex:
        if segment.number not in self._building:
            head = segment.header.head
            self._building[segment.number] = SegmentIndex((), [HEADER_BYTES], [head], [0])
        return self._building[segment.number]

    def _header(self, number: int) -> Header:
        if number not in self._headers:
            with self._open(number) as segment:
                self._headers[number] = segment.header
        return self._headers[number]

    def _open(self, number: int) -> Segment:
        try:
            return Segment(self._disk, number)
        except JournalCorruptError:
            mark = read_mark(self._disk)
            if mark and number < mark.oldest_segment:
                raise FloorMovedError from None
            raise
