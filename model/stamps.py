"""Each batch has a stamp from its channel's hybrid clock, so that all nodes agree on the latest.

A stamp is the later of the wall clock, in microseconds, and one past the highest that the node has
seen on the channel. So a write beats all that its node had seen, whatever the clocks say.
"""

from .limits import MAX_NUMBER

STAMP = "t"
"""Its key in a batch's `extras`."""
TICKS_PER_MS = 1000

_BYTES = 8


def next_stamp(highest: int, wall_ms: int) -> int:
    return min(max(highest + 1, wall_ms * TICKS_PER_MS), MAX_NUMBER)


def stamped(stamp: int) -> dict[str, bytes]:
    return {STAMP: stamp.to_bytes(_BYTES)}


def stamp_in(extras: dict[str, bytes]) -> int:
    """0 if there is none, as in a batch of release 1."""
    encoded = extras.get(STAMP, b"")
    stamp = int.from_bytes(encoded) if len(encoded) == _BYTES else 0
    return stamp if stamp <= MAX_NUMBER else 0
