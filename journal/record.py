"""Checksummed records, and the groups that they commit in.

A record is a 24-byte header and a MessagePack body. The header's checksum is seeded with the
segment and the offset, so a record is valid only where it was written: bytes inside an event that
look like a record never pass for one.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import Literal
from zlib import crc32

import msgspec
from msgspec import Struct

from ..model.batch import Change, Run
from ..model.errors import UnsupportedError
from ..model.limits import MIB
from ..model.state import JournalState
from .disk import File

FIRST = 1
LAST = 2
OPTIONAL = 4
"""A reader that does not know this record's kind may skip it."""
_KNOWN_FLAGS = FIRST | LAST | OPTIONAL

_MAGIC = b"\xd1\x7e"
_FIELDS = struct.Struct("<2sHIQI")  # Magic, flags, body length, group, body checksum.
_HEADER = struct.Struct(_FIELDS.format + "I")
_CHUNK_BYTES = MIB

Kind = Literal["removed", "dropped", "state", "summary"]


class RunList(Struct, tag=6, array_like=True):
    """Ends a pack. Each list has a value for each run."""

    offsets: list[int] = []
    seqs: list[int] = []
    lasts: list[int] = []
    arrivals_ms: list[int] = []
    """The latest in each."""
    digest_bytes: list[int] = []


class StatePart(Struct, tag=7, array_like=True, frozen=True):
    """In the state log: a snapshot after segment `last`, a summary of `first` to `last`, or what
    was dropped up to drop number `first`."""

    kind: Kind
    first: int
    last: int
    state: bytes
    """Compressed."""


Body = Change | JournalState | Run | RunList | StatePart
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Body).decode


class Record(Struct, gc=False):
    offset: int
    end: int
    flags: int
    group: int
    body: Body | None
    """None for an optional record of a later release."""


class BadRecordError(Exception):
    """No valid record starts at `offset`. The caller knows whether that is a tear or damage."""

    def __init__(self, offset: int) -> None:
        super().__init__(offset)
        self.offset = offset


def frame(body: bytes, flags: int, group: int, salt: int, offset: int) -> bytes:
    fields = _FIELDS.pack(_MAGIC, flags, len(body), group, crc32(body))
    return fields + crc32(fields, salt ^ offset).to_bytes(4, "little") + body


def encode_group(bodies: Sequence[Body], group: int, salt: int, offset: int) -> bytes:
    records = []
    for index, body in enumerate(bodies):
        flags = FIRST * (index == 0) | LAST * (index == len(bodies) - 1)
        records.append(frame(_encode(body), flags, group, salt, offset))
        offset += len(records[-1])
    return b"".join(records)


def read_records(
    file: File, salt: int, offset: int, end: int, chunk_bytes: int = _CHUNK_BYTES
) -> Iterator[Record]:
    """The records that fill `offset` to `end`, or as many as come before a `BadRecordError`."""
    chunk, start = memoryview(b""), offset
    while offset < end:
        if offset + _HEADER.size > start + len(chunk):
            chunk, start = memoryview(file.read(offset, min(chunk_bytes, end - offset))), offset
            if len(chunk) < _HEADER.size:
                raise BadRecordError(offset)
        at = offset - start
        _, flags, length, group, body_crc, header_crc = _HEADER.unpack_from(chunk, at)
        stop = offset + _HEADER.size + length
        if crc32(chunk[at : at + _FIELDS.size], salt ^ offset) != header_crc or stop > end:
            raise BadRecordError(offset)
        if stop <= start + len(chunk):
            body = chunk[at + _HEADER.size : stop - start]
        else:
            body = memoryview(file.read(offset + _HEADER.size, length))
        if not length or len(body) != length or crc32(body) != body_crc:
            raise BadRecordError(offset)
        yield Record(offset, stop, flags, group, _understand(body, flags, offset))
        offset = stop


def _understand(body: memoryview, flags: int, offset: int) -> Body | None:
    # The checksums hold, so what cannot be decoded is not damage: a later release wrote it.
    if not flags & ~_KNOWN_FLAGS:
        try:
            decoded: Body = _decode(body)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            if flags & OPTIONAL:
                return None
        else:
            return decoded
    raise UnsupportedError(
        f"the journal record at offset {offset} was written by a later release. Upgrade tidelog."
    )


def record_end(file: File, salt: int, offset: int) -> int | None:
    """Where the record at `offset` ends, if its header is valid."""
    data = file.read(offset, _HEADER.size)
    if data[_FIELDS.size :] != crc32(data[: _FIELDS.size], salt ^ offset).to_bytes(4, "little"):
        return None
    length: int = _HEADER.unpack(data)[2]
    return offset + _HEADER.size + length


def find_header(file: File, salt: int, offset: int, end: int, flags: int = 0) -> int | None:
    """The offset of the first valid header from `offset` on that has all of `flags`."""
    while offset < end:
        chunk = file.read(offset, min(_CHUNK_BYTES + _HEADER.size - 1, end - offset))
        at = chunk.find(_MAGIC)
        while 0 <= at <= len(chunk) - _HEADER.size:
            _, found, *_, header_crc = _HEADER.unpack_from(chunk, at)
            valid = crc32(chunk[at : at + _FIELDS.size], salt ^ (offset + at)) == header_crc
            if valid and found & flags == flags:
                return offset + at
            at = chunk.find(_MAGIC, at + 1)
        offset += _CHUNK_BYTES
    return None


def recover_salt(file: File, offset: int) -> int | None:
    """Works out a segment's salt from its records, when its header is lost.

    A checksum can be run backwards to the seed that it began with. The first record whose
    body is intact is the one used.
    """
    chunk = file.read(offset, _CHUNK_BYTES)
    at = chunk.find(_MAGIC)
    while 0 <= at <= len(chunk) - _HEADER.size:
        _, _, length, _, body_crc, header_crc = _HEADER.unpack_from(chunk, at)
        start = offset + at + _HEADER.size
        if 0 < length <= file.size() - start and crc32(file.read(start, length)) == body_crc:
            return _seed(chunk[at : at + _FIELDS.size], header_crc) ^ (offset + at)
        at = chunk.find(_MAGIC, at + 1)
    return None


def _seed(data: bytes, checksum: int) -> int:
    """The value for which `crc32(data, value) == checksum`."""
    register = checksum ^ 0xFFFFFFFF
    for byte in reversed(data):
        for _ in range(8):
            register = (register ^ 0xEDB88320) << 1 | 1 if register >> 31 else register << 1
        register ^= byte
    return register ^ 0xFFFFFFFF
