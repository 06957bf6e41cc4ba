"""`tidelog publish --file`: each line of JSON Lines becomes one event's data."""

from collections.abc import Iterator
from typing import BinaryIO

import msgspec

from ..client import Bus, Event, InvalidEventError


def import_file(bus: Bus, channel: str, file: BinaryIO, type: str, source: str | None) -> object:
    published, cursor = 0, None
    try:
        for rows in _batches(file):
            events = [Event(row, type=type, source=source) for row in rows]
            cursor = bus.publish_many(channel, events)[-1].cursor
            published += len(events)
    except InvalidEventError as error:
        raise InvalidEventError(f"{error} {published:,} events were stored before it.") from None
    return {"published": published, "duplicates": 0, "cursor": cursor}


def _batches(file: BinaryIO) -> Iterator[list[msgspec.Raw]]:
    number = 0
    while lines := file.readlines(1 << 18):
        rows: list[msgspec.Raw] = []
        for line in lines:
            number += 1
            try:
                if text := line.decode("utf-8-sig").strip():
                    rows.append(msgspec.json.decode(text.encode(), type=msgspec.Raw))
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                if rows:
                    yield rows
                raise InvalidEventError(f"line {number} is not JSON: {error}.") from None
        if rows:
            yield rows
