"""One file that is appended to: a header, and then groups of records.

Invariant: a segment gets its name only once its header is synced, the segment before it is
complete, and the state log has that one's summary. So only the newest can have a torn tail.

In format 1 there was no state log, and each segment began with a checkpoint of the whole state.
"""

import struct
from collections.abc import Iterator
from typing import Self
from zlib import crc32

from msgspec import structs

from ...model.errors import JournalCorruptError, UnsupportedError
from ...model.files import Header
from ...model.limits import KIB
from ...model.state import JournalState
from ..disk import Disk, File, Mode
from ..files import MissingFileError, corrupt, segment_file
from ..record import BadRecordError, Record, read_records, record_end

FORMAT_VERSION = 2

_MAGIC = b"TIDELOG\n"
_FIELDS = struct.Struct("<8sIQQQqd")
HEADER_BYTES = _FIELDS.size + 4


def encode_header(header: Header) -> bytes:
    fields = _FIELDS.pack(_MAGIC, FORMAT_VERSION, *structs.astuple(header))
    return fields + crc32(fields).to_bytes(4, "little")


def has_intact_header(file: File) -> bool:
    data = file.read(0, HEADER_BYTES)
    return data[_FIELDS.size :] == crc32(data[: _FIELDS.size]).to_bytes(4, "little")


def check_format(disk: Disk, path: str, version: int) -> None:
    if not 1 <= version <= FORMAT_VERSION:
        raise UnsupportedError(
            f"{disk.describe(path)} has format {version}, "
            f"and this release reads up to format {FORMAT_VERSION}. Upgrade tidelog."
        )


class Segment:
    """An open segment whose header is valid."""

    def __init__(self, disk: Disk, number: int, mode: Mode = "read") -> None:
        self._disk, self.number, self.name = disk, number, segment_file(number)
        try:
            self.file = disk.open(self.name.path, mode)
        except FileNotFoundError:
            raise MissingFileError.of(disk, self.name) from None
        try:
            self._read_header()
        except BaseException:
            self.file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.file.close()

    def _read_header(self) -> None:
        if not has_intact_header(self.file):
            raise self.corrupt(0, "the segment's header is damaged")
        fields = self.file.read(0, _FIELDS.size)
        _, version, *values = _FIELDS.unpack(fields)
        check_format(self._disk, self.name.path, version)
        self.header, self.salt = Header(*values), crc32(fields)
        self.has_checkpoint: bool = version == 1
        if self.header.number != self.number:
            raise self.corrupt(0, f"the file holds segment {self.header.number}")

    def checkpoint(self) -> tuple[JournalState, int]:
        """In format 1: the state before this segment, and the offset of its first group."""
        try:
            records = read_records(self.file, self.salt, HEADER_BYTES, self.file.size(), 4 * KIB)
            record = next(records, None)
        except BadRecordError:
            record = None
        if record is None or not isinstance(record.body, JournalState):
            raise self.corrupt(HEADER_BYTES, "the checkpoint is damaged")
        return record.body, record.end

    def first_group(self) -> int:
        """Its offset. A checkpoint is passed over unread, since most of a segment can be that."""
        if not self.has_checkpoint:
            return HEADER_BYTES
        return record_end(self.file, self.salt, HEADER_BYTES) or HEADER_BYTES

    def records(self, start: int, end: int) -> Iterator[Record]:
        """Reads a stretch that was committed, where any bad record is damage."""
        try:
            yield from read_records(self.file, self.salt, start, end)
        except BadRecordError as bad:
            raise self.corrupt(bad.offset, "a record is damaged or cut short") from None

    def corrupt(self, offset: int, what: str) -> JournalCorruptError:
        return corrupt(self._disk, self.name.path, offset, what)
