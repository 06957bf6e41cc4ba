"""When an event arrived, by the journal's clock.

An entry records the wall clock, which may be set at any time. So whenever the two clocks have moved
apart, a control record in the same group says how they stand. That is about once for each boot.
"""

from bisect import bisect_right
from collections.abc import Sequence

import msgspec
from msgspec import Struct

from .batch import Control
from .state import JournalState

CLOCK = "clock"

_TOLERANCE_MS = 100
_MOST_READINGS = 256


class Reading(Struct, frozen=True, order=True, array_like=True, gc=False):
    """Of both clocks, for the events from `seq` on."""

    seq: int
    wall_ms: int
    clock_ms: int


_decode = msgspec.msgpack.Decoder(Reading).decode


def readings_of(state: JournalState) -> list[Reading]:
    return sorted(map(_decode, state.controls.get(CLOCK, {}).values()))


def corrections(readings: Sequence[Reading], now: Reading) -> list[Control]:
    """What must be journalled before an event that arrives `now`."""
    if readings:
        last = readings[-1]
        if abs(now.wall_ms - last.wall_ms - now.clock_ms + last.clock_ms) <= _TOLERANCE_MS:
            return []
    forgotten = [Control(CLOCK, str(own.seq), None) for own in readings[: 1 - _MOST_READINGS]]
    return [*forgotten, Control.of(CLOCK, str(now.seq), now)]


def arrived_s(readings: Sequence[Reading], seq: int, arrival_ms: int) -> float | None:
    """Never too early. None if no event has arrived since the upgrade from release 1."""
    at = bisect_right(readings, seq, key=lambda reading: reading.seq)
    if at == 0:
        return readings[0].clock_ms / 1000 if readings else None
    reading = readings[at - 1]
    return (reading.clock_ms + arrival_ms - reading.wall_ms + _TOLERANCE_MS) / 1000
