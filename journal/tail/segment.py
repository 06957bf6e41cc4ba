"""One file of the journal: a header, a checkpoint, and then groups of records.

Invariant: a segment gets its name only once its header and checkpoint are synced, and only once
the segment before it is complete. So any suffix of the segments is a whole journal, and only the
newest can have a torn tail.
"""

import re
import struct
from collections.abc import Iterator
from typing import Self
from zlib import crc32

from msgspec import Struct, structs

from ...model.errors import JournalCorruptError, UnsupportedError
from ...model.limits import KIB
from ...model.state import JournalState
from ..disk import Disk, File, Mode, write_whole
from ..record import BadRecordError, Record, encode_group, read_records

FOLDER = "journal"
FORMAT_VERSION = 1

_MAGIC = b"TIDELOG\n"
_FIELDS = struct.Struct("<8sIQQQqd")
HEADER_BYTES = _FIELDS.size + 4
_NAME = re.compile(r"([0-9]{12})\.seg")


class Header(Struct, frozen=True):
    number: int
    head: int
    """The last sequence number before this segment."""
    previous_size: int
    previous_arrival_ms: int
    """The latest arrival in the segment before, by the wall clock."""
    opened_s: float
    """By the journal's own clock, which no step of the wall clock moves."""

    def _fields(self) -> bytes:
        return _FIELDS.pack(_MAGIC, FORMAT_VERSION, *structs.astuple(self))

    @property
    def salt(self) -> int:
        return crc32(self._fields())

    def with_checkpoint(self, state: JournalState) -> bytes:
        """The bytes that a segment starts with."""
        checkpoint = encode_group([state], 0, self.salt, HEADER_BYTES)
        return self._fields() + self.salt.to_bytes(4, "little") + checkpoint


def segment_name(number: int) -> str:
    return f"{FOLDER}/{number:012d}.seg"


def list_segments(disk: Disk) -> list[int]:
    return [int(match[1]) for match in map(_NAME.fullmatch, disk.list(FOLDER)) if match]


def has_intact_header(file: File) -> bool:
    data = file.read(0, HEADER_BYTES)
    return data[_FIELDS.size :] == crc32(data[: _FIELDS.size]).to_bytes(4, "little")


def set_aside(disk: Disk, number: int, offset: int, data: bytes) -> str:
    """Keeps bytes that are about to leave a segment. Returns where."""
    name = f"damaged/{number:012d}-{offset}-{crc32(data):08x}"
    write_whole(disk, name, data)
    return name


def corrupt(disk: Disk, name: str, offset: int, what: str) -> JournalCorruptError:
    return JournalCorruptError(
        f"{disk.describe(name)} at offset {offset}: {what}. "
        "Restore a backup, or stop the node and run `tidelog repair` to keep every good record."
    )


class Segment:
    """An open segment whose header is valid."""

    def __init__(self, disk: Disk, number: int, mode: Mode = "read") -> None:
        self._disk = disk
        self.number = number
        try:
            self.file = disk.open(segment_name(number), mode)
        except FileNotFoundError:
            raise self.corrupt(0, "the segment is missing") from None
        try:
            self.header = self._read_header()
        except BaseException:
            self.file.close()
            raise
        self.salt = self.header.salt

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.file.close()

    def _read_header(self) -> Header:
        if not has_intact_header(self.file):
            raise self.corrupt(0, "the segment's header is damaged")
        _, version, *values = _FIELDS.unpack(self.file.read(0, _FIELDS.size))
        if version != FORMAT_VERSION:
            raise UnsupportedError(
                f"{self._disk.describe(segment_name(self.number))} has format {version}, "
                f"and this release reads format {FORMAT_VERSION}. Upgrade tidelog."
            )
        header = Header(*values)
        if header.number != self.number:
            raise self.corrupt(0, f"the file holds segment {header.number}")
        return header

    def checkpoint(self) -> tuple[JournalState, int]:
        """The state before this segment, and the offset of its first group."""
        try:
            records = read_records(self.file, self.salt, HEADER_BYTES, self.file.size(), 4 * KIB)
            record = next(records, None)
        except BadRecordError:
            record = None
        if record is None or not isinstance(record.body, JournalState):
            raise self.corrupt(HEADER_BYTES, "the checkpoint is damaged")
        return record.body, record.end

    def records(self, start: int, end: int) -> Iterator[Record]:
        """Reads a stretch that was committed, where any bad record is damage."""
        try:
            yield from read_records(self.file, self.salt, start, end)
        except BadRecordError as bad:
            raise self.corrupt(bad.offset, "a record is damaged or cut short") from None

    def corrupt(self, offset: int, what: str) -> JournalCorruptError:
        return corrupt(self._disk, segment_name(self.number), offset, what)
