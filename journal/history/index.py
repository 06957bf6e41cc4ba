"""The one index of the history: for each key, the runs that have it.

A posting is a key's hash and a run's first sequence number, in one integer. Sequence numbers never
change, so merging packs leaves the index alone. Postings lie sorted in a few sheets, each for a
stretch of the journal, and neighbouring sheets are merged so that a search looks at few.

The index is derived, and is never synced. Every page of it has a checksum, because a posting that
went missing would be a silent gap: a bad sheet is dropped, read past, and rebuilt.
"""

import heapq
import sys
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from functools import lru_cache
from itertools import islice
from zlib import crc32

import msgspec
from msgspec import Struct

from ...model.compression import compress, decompress
from ...model.steps import Steps
from ..disk import Disk, File
from .keys import UNKNOWN, Needs

FOLDER = "index"

_SUFFIX = ".keys"
_SEQ_BITS = 40
_SEQ_MASK = (1 << _SEQ_BITS) - 1
_PAGE_POSTINGS = 1024
_CACHED_PAGES = 128
_PROBES_PER_STEP = 32


class BadSheetError(Exception):
    """The index has shrunk. Ask again how far it reaches."""


def posting(key: str, seq: int) -> int:
    return (crc32(key.encode()) & 0xFFFFFF) << _SEQ_BITS | seq


class _Sheet(Struct, array_like=True, eq=False):
    """The end of a sheet's file, after its pages."""

    after: int
    last: int
    """It is for the runs between these two sequence numbers."""
    stamp: int
    """Ties it to one history: the epoch of the event at `last`."""
    postings: int = 0
    firsts: list[int] = []
    """Each page's first posting."""
    offsets: list[int] = []
    """Where each page starts, and then where the last one ends."""
    run_bytes: int = 0
    """Of the runs that it was made from."""

    @property
    def path(self) -> str:
        return f"{FOLDER}/{self.after:015d}-{self.last:015d}{_SUFFIX}"


class Index:
    def __init__(self, disk: Disk, floor: int, stamp_at: Callable[[int], int | None]) -> None:
        self._disk, self._floor = disk, floor
        self._sheets: list[_Sheet] = []
        self.has_shrunk = False
        self._page = lru_cache(_CACHED_PAGES)(self._read_page)
        found = filter(None, map(self._load, self._paths()))
        for sheet in sorted(found, key=lambda sheet: (sheet.after, -sheet.last)):
            if sheet.after <= self.last < sheet.last and (
                not self._sheets or sheet.after == self.last
            ):
                self._sheets.append(sheet)
        if self._sheets and stamp_at(self.last) != self._sheets[-1].stamp:
            self._sheets = []
        self.remove_others()

    @property
    def last(self) -> int:
        """Every run from the floor up to this sequence number is indexed."""
        return max(self._floor, self._sheets[-1].last if self._sheets else 0)

    @property
    def run_bytes(self) -> int:
        return sum(sheet.run_bytes for sheet in self._sheets)

    # Searching

    def find(self, needs: Needs, seq: int, step: int) -> Steps[int | None]:
        """The nearest posting to `seq` that meets `needs`: from it on, or with step -1 back."""
        nearest, known = (min if step > 0 else max), dict[str, int | None]()

        def probe(keys: Iterable[str], seq: int) -> Steps[int | None]:
            hits = []
            for number, key in enumerate(keys, 1):
                hit = known.get(key, seq - step)
                if hit is not None and (hit - seq) * step < 0:
                    hit = known[key] = self._nearest(key, seq, step)
                hits += [hit] if hit is not None else []
                if number % _PROBES_PER_STEP == 0:
                    yield
            return nearest(hits, default=None)

        sheets, unknown = self._sheets, (yield from probe([UNKNOWN], seq))
        target: int | None = seq
        agreed = 0
        while target is not None and agreed < len(needs):
            for keys in needs:
                hit: int | None = yield from probe(keys, target)
                agreed, target = agreed + 1 if hit == target else 1, hit
                if target is None or agreed >= len(needs):
                    break
            yield
        if self._sheets is not sheets:  # What was found may not hold for all that it now covers.
            raise BadSheetError
        return nearest((hit for hit in (target, unknown) if hit is not None), default=None)

    def _nearest(self, key: str, seq: int, step: int) -> int | None:
        wanted = posting(key, seq)
        for sheet in self._sheets[::step]:
            if (sheet.last < seq if step > 0 else sheet.after >= seq) or not sheet.firsts:
                continue
            number = max(0, bisect_right(sheet.firsts, wanted) - 1)
            page = self._page(sheet, number)
            if step < 0:
                found = page[: bisect_right(page, wanted)][-1:].tolist()
            else:
                at = bisect_left(page, wanted)
                found = page[at : at + 1].tolist() or sheet.firsts[number + 1 : number + 2]
            if found and found[0] >> _SEQ_BITS == wanted >> _SEQ_BITS:
                return found[0] & _SEQ_MASK
        return None

    def _read_page(self, sheet: _Sheet, number: int) -> "array[int]":
        start, end = sheet.offsets[number : number + 2]
        try:
            with closing(self._disk.open(sheet.path)) as file:
                data = _checked(file.read(start, end - start))
            page = array("Q", decompress(data, 8 * _PAGE_POSTINGS))
        except (OSError, ValueError):
            self._keep(
                self._sheets[: self._sheets.index(sheet)] if sheet in self._sheets else self._sheets
            )
            self.has_shrunk = True
            raise BadSheetError from None
        return _little_endian(page)

    # Keeping it up

    def add(
        self, after: int, last: int, stamp: int, postings: list[int], run_bytes: int = 0
    ) -> Steps[None]:
        if after == self.last and last <= _SEQ_MASK:
            sheet = _Sheet(after, last, stamp, run_bytes=run_bytes)
            yield from self._write(sheet, iter(sorted(postings)))
            if after == self.last:
                self._keep([*self._sheets, sheet])

    def clear(self) -> None:
        self._keep([])

    def set_floor(self, floor: int) -> None:
        if floor > self._floor:
            self._floor = floor
            self._keep([sheet for sheet in self._sheets if sheet.last > floor])

    def merge(self) -> Steps[None]:
        """Until each sheet is over twice the next, and retention has left half of the oldest."""
        while stretch := self._worth_merging():
            floor = self._floor
            merged = _Sheet(max(floor, stretch[0].after), stretch[-1].last, stretch[-1].stamp)
            merged.run_bytes = sum(sheet.run_bytes for sheet in stretch)
            postings = heapq.merge(*map(self._postings, stretch))
            yield from self._write(merged, (one for one in postings if one & _SEQ_MASK > floor))
            if all(sheet in self._sheets for sheet in stretch):
                sheets = [sheet for sheet in self._sheets if sheet not in stretch]
                self._keep(sorted([*sheets, merged], key=lambda sheet: sheet.last))

    def _worth_merging(self) -> list[_Sheet]:
        sheets, start = self._sheets, len(self._sheets) - 1
        while start > 0 and sheets[start - 1].postings <= 2 * sum(
            s.postings for s in sheets[start:]
        ):
            start -= 1
        if len(sheets) - start > 1:
            return sheets[start:]
        return [s for s in sheets[:1] if self._floor - s.after > s.last - self._floor]

    def _postings(self, sheet: _Sheet) -> Iterator[int]:
        for number in range(len(sheet.firsts)):
            yield from self._read_page(sheet, number)

    def _write(self, sheet: _Sheet, postings: Iterator[int]) -> Steps[_Sheet]:
        """A sheet that was cut short has no end, so it needs no temporary name."""
        with closing(self._disk.open(sheet.path, "create")) as file:
            sheet.offsets.append(0)
            while page := array("Q", islice(postings, _PAGE_POSTINGS)):
                sheet.firsts.append(page[0])
                sheet.postings += len(page)
                data = compress(_little_endian(page).tobytes())
                sheet.offsets.append(_write_checked(file, sheet.offsets[-1], data))
                yield
            end = _write_checked(file, sheet.offsets[-1], msgspec.msgpack.encode(sheet))
            file.write(end, sheet.offsets[-1].to_bytes(8, "little"))
        return sheet

    def _load(self, path: str) -> _Sheet | None:
        with (
            suppress(OSError, ValueError, msgspec.DecodeError),
            closing(self._disk.open(path)) as file,
        ):
            end = max(0, file.size() - 8)
            start = min(int.from_bytes(file.read(end, 8), "little"), end)
            sheet = msgspec.msgpack.decode(_checked(file.read(start, end - start)), type=_Sheet)
            return sheet if sheet.path == path else None
        return None

    def _keep(self, sheets: list[_Sheet]) -> None:
        gone, self._sheets = [sheet for sheet in self._sheets if sheet not in sheets], sheets
        for sheet in gone:
            with suppress(OSError):
                self._disk.remove(sheet.path)

    def _paths(self) -> list[str]:
        return [f"{FOLDER}/{name}" for name in self._disk.list(FOLDER) if name.endswith(_SUFFIX)]

    def remove_others(self) -> None:
        """Call it only while nothing is being added or merged."""
        for path in set(self._paths()) - {sheet.path for sheet in self._sheets}:
            with suppress(OSError):
                self._disk.remove(path)


def remove_index(disk: Disk) -> None:
    for name in disk.list(FOLDER):
        disk.remove(f"{FOLDER}/{name}")


def _little_endian(page: "array[int]") -> "array[int]":
    if sys.byteorder == "big":
        page.byteswap()
    return page


def _write_checked(file: File, offset: int, data: bytes) -> int:
    file.write(offset, crc32(data).to_bytes(4, "little") + data)
    return offset + 4 + len(data)


def _checked(data: bytes) -> bytes:
    if len(data) <= 4 or crc32(data[4:]).to_bytes(4, "little") != data[:4]:
        raise ValueError("a checksum is wrong")
    return data[4:]
