"""Which files make up a journal.

A pack gets its name before the files that it replaces are removed, so a folder can hold both. The
one that covers more counts, or else the later edition, and the others are leftovers.
"""

import re
from collections.abc import Iterator, Sequence
from zlib import crc32

from ..model.errors import JournalCorruptError
from ..model.files import FOLDER, FileName
from .disk import Disk, write_whole

_NAME = re.compile(r"([0-9]{12})(?:\.seg|-([0-9]{12})(?:-([1-9][0-9]*))?\.pack)")
_DAMAGED, _TORN, _TEARS_KEPT = "damaged", "torn-", 4


def segment_file(number: int) -> FileName:
    return FileName(number, number)


def parse_name(text: str) -> FileName | None:
    m = _NAME.fullmatch(text)
    return FileName(int(m[1]), int(m[2] or m[1]), bool(m[2]), int(m[3] or 0)) if m else None


def list_all(disk: Disk) -> list[FileName]:
    return [name for name in map(parse_name, disk.list(FOLDER)) if name]


def without_leftovers(names: Sequence[FileName]) -> list[FileName]:
    kept: list[FileName] = []
    for name in sorted(
        names, key=lambda own: (own.first, -own.last, not own.is_pack, -own.edition)
    ):
        if not kept or name.last > kept[-1].last:
            kept.append(name)
    return kept


def covering(found: Sequence[FileName], oldest: int, newest: int) -> Iterator[FileName]:
    """The files for these segments and any later. One that is missing is named as a segment."""
    for name in without_leftovers(found):
        if name.last >= oldest:
            yield from map(segment_file, range(oldest, name.first))
            yield name
            oldest = name.last + 1
    yield from map(segment_file, range(oldest, newest + 1))


def set_aside(disk: Disk, number: int, offset: int, data: bytes, prefix: str = "") -> str:
    """Keeps bytes that are about to leave a file. Returns where."""
    name = f"{_DAMAGED}/{prefix}{number:012d}-{offset:012d}-{crc32(data):08x}"
    write_whole(disk, name, data)
    return name


def set_tear_aside(disk: Disk, number: int, offset: int, data: bytes) -> str:
    """Any power cut may tear a write that was never acknowledged, so only the last few stay."""
    tears = [name for name in disk.list(_DAMAGED) if name.startswith(_TORN)]
    for name in tears[: 1 - _TEARS_KEPT]:
        disk.remove(f"{_DAMAGED}/{name}")
    return set_aside(disk, number, offset, data, _TORN)


def corrupt(disk: Disk, path: str, offset: int, what: str) -> JournalCorruptError:
    return JournalCorruptError(
        f"{disk.describe(path)} at offset {offset}: {what}. "
        "Restore a backup, or stop the node and run `tidelog repair` to keep every good record."
    )


class MissingFileError(JournalCorruptError):
    """To a reader beside a running writer, this may only mean that the file was replaced."""

    @classmethod
    def of(cls, disk: Disk, name: FileName) -> "MissingFileError":
        what = "the file is missing, and no pack holds its events"
        return cls(str(corrupt(disk, name.path, 0, what)))
