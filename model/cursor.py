"""A place in one node's journal.

The text form is a version digit, the sequence number in 15 digits, and the epoch that wrote that
event. The fixed width makes one journal's cursors sort as text. The epoch tells this history from
another node's, and from one that a restore erased.

The cursor that `cursor_expired` offers may stand before events that are gone, if others among them
are kept. It then ends with the number of drops that its reader has been told of.
"""

import re
from collections.abc import Iterable
from typing import Self

from msgspec import Struct

from .errors import InvalidCursorError

OLDEST = "0"

_VERSION_1 = 10**15
_REPAIR_BITS = 20
_LAST_DIGITS = [f"{number:02d}" for number in range(100)]
"""Formatting a number takes three times as long as the rest of making a cursor."""
_TEXT = re.compile(r"1([0-9]{15})-([0-9a-f]{16})(?:-([0-9]{1,12}))?")


class Cursor(Struct, frozen=True, array_like=True, gc=False):
    seq: int
    epoch: int

    def __str__(self) -> str:
        return f"{_VERSION_1 + self.seq}-{self.epoch:016x}"

    @classmethod
    def parse(cls, text: object) -> Self:
        match = _TEXT.fullmatch(text) if isinstance(text, str) else None
        if match is None:
            raise InvalidCursorError(
                f"{text!r:.80} is not a cursor. "
                f'Use one from an event or a receipt, or "{OLDEST}" for the oldest event kept.'
            )
        return cls(int(match[1]), int(match[2], 16))


def with_drops(cursor: Cursor, drops: int) -> str:
    return f"{cursor}-{drops}" if drops else str(cursor)


def drops_in(text: str) -> int:
    match = _TEXT.fullmatch(text)
    return int(match[3] or 0) if match else 0


def known_of(repairs: int, drops: int) -> int:
    """The one number in which a reader carries the repairs and the drops that it knows of."""
    return repairs | drops << _REPAIR_BITS


def repairs_in(known: int) -> int:
    return known & (1 << _REPAIR_BITS) - 1


def drops_known(known: int) -> int:
    return known >> _REPAIR_BITS


def format_cursors(epoch: int, seq: int, offsets: Iterable[int]) -> list[str]:
    """The cursors of the events at `offsets` from `seq`, without a `Cursor` for each."""
    base, suffix = _VERSION_1 + seq, f"-{epoch:016x}"
    if not (isinstance(offsets, range) and offsets.step == 1):
        return [f"{base + offset}{suffix}" for offset in offsets]
    start, stop, size = base + offsets.start, base + offsets.stop, len(_LAST_DIGITS)
    cursors = []
    for block in range(start - start % size, stop, size):
        stem, endings = str(block // size), _LAST_DIGITS[max(0, start - block) : stop - block]
        cursors += [f"{stem}{ending}{suffix}" for ending in endings]
    return cursors
