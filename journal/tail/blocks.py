"""What the reader knows about one segment, so that it reads only the blocks that matter.

A block is a run of records of about 32 KiB, or one larger record. The hashes of each block's
channels, types, subjects and tokens stand end to end in one byte string, which `find` searches
faster than any Python structure could be loaded. They are found anew after a restart.
"""

import re
import struct
from array import array
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from zlib import crc32

import msgspec
from msgspec import Struct

from ...model.batch import Entry, Stored
from ...model.columns import labels_of
from ...model.errors import UnsupportedError
from ...model.limits import KIB
from ...model.ranges import Inventory
from ...model.run import BadRunError, opened
from ...model.steps import Steps
from ..disk import Disk, read_whole
from ..history.index import FOLDER
from ..record import BadRecordError, find_header, read_records
from .segment import Segment

_CACHED_SEGMENTS = 4
_STORED = re.compile(r"([0-9]{12})\.idx")
_BLOCK_BYTES = 32 * KIB
_SEPARATE_SEARCHES = 16


def _hashes(keys: Collection[str]) -> bytes:
    return struct.pack(f">{len(keys)}I", *map(crc32, map(str.encode, keys)))


class Blocks(Struct, array_like=True):
    stamp: tuple[int, ...]
    """In format 1 they were stored, and this ties them to their segment."""
    offsets: list[int]
    """Where each block starts, and then where the last one ends. The next two run alongside."""
    heads: list[int]
    """The last sequence number before each block."""
    key_offsets: list[int]
    arrivals_ms: list[int] = []
    """The latest arrival in each block."""
    keys: bytearray = msgspec.field(default_factory=bytearray)
    id_digests: bytearray = msgspec.field(default_factory=bytearray)
    held: Inventory = msgspec.field(default_factory=Inventory)
    damaged: list[int] = []
    """Blocks that could hold anything. Every search visits them, and so reports them. One with
    a batch that this release cannot read counts too."""

    def extend(self, segment: Segment, end: int) -> Iterator[None]:
        """Indexes the segment up to `end`, and pauses after each block."""
        while self.offsets[-1] < end:
            self._add_block(segment, end)
            yield

    def _add_block(self, segment: Segment, end: int) -> None:
        start = offset = self.offsets[-1]
        head, arrival_ms = self.heads[-1], 0
        keys: set[str | None] = set()
        entries = []
        try:
            for record in read_records(segment.file, segment.salt, start, end, _BLOCK_BYTES):
                offset = record.end
                if isinstance(record.body, Stored):
                    entries.append(record.body)
                if offset - start >= _BLOCK_BYTES:
                    break
        except BadRecordError:
            if offset == start:
                offset = find_header(segment.file, segment.salt, start + 1, end) or end
                self.damaged.append(len(self.arrivals_ms))
        for entry in entries:
            try:
                self._note(entry, keys)
            except (UnsupportedError, BadRunError):
                self.damaged.append(len(self.arrivals_ms))
            head, arrival_ms = entry.last, max(arrival_ms, entry.arrival_ms)
        if entries and self.damaged:
            self.heads[-1] = entries[0].seq - 1  # So a cursor past the damage can read on.
        # Frequent reads of the newest segment would otherwise leave it in splinters.
        if len(self.offsets) > 1 and start - self.offsets[-2] < _BLOCK_BYTES and not self.damaged:
            del self.offsets[-1], self.heads[-1], self.key_offsets[-1]
            arrival_ms = max(arrival_ms, self.arrivals_ms.pop())
        self.keys += _hashes([key for key in keys if key is not None])
        self.offsets.append(offset)
        self.heads.append(head)
        self.key_offsets.append(len(self.keys))
        self.arrivals_ms.append(arrival_ms)

    def _note(self, stored: Stored, keys: set[str | None]) -> None:
        if isinstance(inside := opened(stored), Entry):
            self.id_digests += inside.id_digests
            self.held.add(*inside.batch.span)
            labels = labels_of(inside.batch)
            keys.update((inside.batch.channel, labels.token), labels.type, labels.subject)
        else:
            self.held.update(inside.held())
            table = inside.table
            keys.update(table.channel, table.token, table.type, table.subject)

    def having(self, after: int, needs: Collection[Collection[str]]) -> Iterator[int]:
        """The blocks that may hold an event after `after` with one key of each of `needs`."""
        count = len(self.arrivals_ms)
        first = max(0, bisect_right(self.heads, after, hi=count) - 1)
        while first and self.key_offsets[first] == self.key_offsets[first + 1]:
            first -= 1  # A block without events cannot say where damage before it ends.
        tests = [self._test_for(alternatives) for alternatives in needs]
        for block in range(first, count):
            start, end = self.key_offsets[block : block + 2]
            if all(has(start, end) for has in tests) or block in self.damaged:
                yield block

    def _test_for(self, alternatives: Collection[str]) -> Callable[[int, int], bool]:
        """Whether a stretch of `keys` may have one of `alternatives`."""
        keys, hashes = self.keys, {_hashes([key]) for key in alternatives}
        if len(hashes) <= _SEPARATE_SEARCHES:
            return lambda start, end: any(keys.find(one, start, end) >= 0 for one in hashes)
        numbers = set(array("I", b"".join(hashes)))
        return lambda start, end: not numbers.isdisjoint(array("I", keys[start:end]))


class BlockCache:
    """The blocks of the last few segments that were read."""

    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self._recent: dict[int, Blocks] = {}

    def of(self, segment: Segment, end: int, is_sealed: bool) -> Steps[Blocks]:
        blocks = self._recent.pop(segment.number, None)
        if blocks is None and is_sealed and segment.has_checkpoint:
            blocks = self._stored(segment, end)
        if blocks is None:
            blocks = Blocks((), [segment.first_group()], [segment.header.head], [0])
        self._recent[segment.number] = blocks
        if len(self._recent) > _CACHED_SEGMENTS:
            del self._recent[min(self._recent.keys() - {max(self._recent), segment.number})]
        yield from blocks.extend(segment, end)
        return blocks

    def keep(self, numbers: Collection[int]) -> None:
        """Forgets the segments that are gone, and removes what format 1 stored of them."""
        self._recent = {n: blocks for n, blocks in self._recent.items() if n in numbers}
        with suppress(OSError):
            for name in self._disk.list(FOLDER):
                if (match := _STORED.fullmatch(name)) and int(match[1]) not in numbers:
                    self._disk.remove(f"{FOLDER}/{name}")

    def _stored(self, segment: Segment, end: int) -> Blocks | None:
        with suppress(OSError, msgspec.DecodeError):
            data = memoryview(read_whole(self._disk, f"{FOLDER}/{segment.number:012d}.idx") or b"")
            if crc32(data[4:]).to_bytes(4) == data[:4]:
                blocks = msgspec.msgpack.decode(data[4:], type=Blocks)
                if (blocks.stamp[0], blocks.offsets[-1]) == (segment.salt, end):
                    return blocks
        return None
