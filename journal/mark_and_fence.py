"""The mark and the fence: two small files that are overwritten in place.

They keep their size, so they can be written when the disk is full. Each holds two copies of its
value, in separate sectors, so a flipped bit or a torn write leaves a good one.
"""

import struct
from zlib import crc32

from msgspec import Struct

from ..model.state import End
from .disk import Disk, read_whole, write_whole

MARK = "mark"
FENCE = "fence"

_SECTOR_BYTES = 512
_MARK = struct.Struct("<QQQQQdd16s?Q")


class Mark(Struct, frozen=True):
    """What the segments cannot say of themselves: that none is missing from either end."""

    serial: int
    oldest_segment: int
    """The oldest segment kept."""
    end: End
    """Everything up to here is committed, so a bad record before it is damage."""
    head: int
    clock_s: float
    """The journal's own clock when the mark was written..."""
    uptime_s: float
    boot: bytes
    """...and the machine's uptime then, which is comparable within one boot."""
    repairing: bool = False
    is_format_1: bool = False

    def encode(self) -> bytes:
        # Release 1 begins at the second field. At the newest segment it finds a format that it
        # does not know and stops, where at the oldest it would take packs for lost segments.
        first = self.oldest_segment if self.is_format_1 else self.end.segment
        place = self.serial, first, self.end.segment, self.end.offset, self.head
        clocks = self.clock_s, self.uptime_s, self.boot
        oldest = 0 if self.is_format_1 else self.oldest_segment
        return _two_copies(_MARK.pack(*place, *clocks, self.repairing, oldest))


def read_mark(disk: Disk) -> Mark | None:
    """None if the file is missing, or both copies are damaged."""
    copies = [_MARK.unpack_from(copy) for copy in _good_copies(disk, MARK)]
    if not copies:
        return None
    serial, first, segment, offset, head, clock_s, uptime_s, boot, repairing, oldest = max(copies)
    end = End(segment, offset)
    return Mark(serial, oldest or first, end, head, clock_s, uptime_s, boot, repairing, not oldest)


def encode_fence(group: int) -> bytes:
    """The contents of a fence that forbids `group` ever to commit."""
    return _two_copies(group.to_bytes(8, "little"))


def read_fence(disk: Disk) -> set[int]:
    """The fenced groups. Empty only if the file is missing, or both copies are damaged."""
    return {int.from_bytes(copy[:8], "little") for copy in _good_copies(disk, FENCE)}


def reset_fence(disk: Disk) -> None:
    write_whole(disk, FENCE, encode_fence(0))


def _two_copies(value: bytes) -> bytes:
    padded = value.ljust(_SECTOR_BYTES - 4, b"\0")
    return (padded + crc32(padded).to_bytes(4, "little")) * 2


def _good_copies(disk: Disk, name: str) -> list[bytes]:
    data = read_whole(disk, name) or b""
    sectors = data[:_SECTOR_BYTES], data[_SECTOR_BYTES : 2 * _SECTOR_BYTES]
    return [
        sector
        for sector in sectors
        if len(sector) == _SECTOR_BYTES
        and crc32(sector[:-4]) == int.from_bytes(sector[-4:], "little")
    ]
