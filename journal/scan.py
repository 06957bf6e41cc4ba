"""Reads a segment from end to end, going on past damage. `verify` and `repair` both start here."""

from collections.abc import Iterator
from dataclasses import dataclass

from .disk import File
from .record import BadRecordError, Record, find_header, read_records


@dataclass(frozen=True, slots=True)
class Damage:
    start: int
    end: int


def scan(file: File, salt: int, offset: int, end: int) -> Iterator[Record | Damage]:
    while offset < end:
        try:
            yield from read_records(file, salt, offset, end)
            return
        except BadRecordError as bad:
            offset = find_header(file, salt, bad.offset + 1, end) or end
            yield Damage(bad.offset, offset)
