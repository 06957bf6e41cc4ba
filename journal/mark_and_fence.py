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
_MARK = struct.Struct("<QQQQQdd16s?")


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

    def encode(self) -> bytes:
        place = self.serial, self.oldest_segment, self.end.segment, self.end.offset, self.head
        return _two_copies(
            _MARK.pack(*place, self.clock_s, self.uptime_s, self.boot, self.repairing)
        )


def read_mark(disk: Disk) -> Mark | None:
    """None if the file is missing, or both copies are damaged."""
    copies = [_MARK.unpack_from(copy) for copy in _good_copies(disk, MARK)]
    if not copies:
        return None
    serial, oldest_segment, segment, offset, *rest = max(copies)
    return Mark(serial, oldest_segment, End(segment, offset), *rest)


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
