"""What a node keeps in its journal about a peer, as a control record.

No event depends on it. Without it a reconnect costs a full offer, and the peer says what is spent.
"""

from contextlib import suppress
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from .cursor import Cursor
from .limits import MAX_NUMBER
from .terms import Terms

PEERS = "peers"

_Count = Annotated[int, Meta(ge=0, le=MAX_NUMBER)]


class Bookmark(Struct, frozen=True, array_like=True):
    """This node holds, or has as a hole, all that the peer could send it up to `position`."""

    position: _Count
    witness: Cursor
    """At or after the position. A journal that has it is the one that the position is in."""
    grants: _Count
    """A checksum of the patterns that decided what the peer could send."""


class Spending(Struct, frozen=True, array_like=True):
    """What a link's budgets have been charged, by the link's own clock."""

    clock_s: Annotated[float, Meta(ge=0, le=1e11)] = 0.0
    slots: Annotated[tuple[tuple[float, _Count, _Count], ...], Meta(max_length=1024)] = ()
    """A budget's period, the number of a slot of time, and the bytes in it."""


class MeterState(Struct, frozen=True, array_like=True):
    sent: int = 0
    received: int = 0
    spending: Spending = Spending()
    boot: bytes = b""
    uptime_s: float = 0.0


class PeerRecord(Struct, frozen=True, array_like=True):
    key: str
    taken: int = 0
    """The peer holds all that this node could send it up to this sequence number."""
    audited: int = 0
    """Retention has been checked against `taken` up to this sequence number."""
    last_seen: float | None = None
    bookmark: Bookmark | None = None
    their_terms: Terms = Terms()
    meter: MeterState = MeterState()

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)


def decode_peer_records(encoded: dict[str, bytes]) -> dict[str, PeerRecord]:
    """One that cannot be read counts as absent."""
    records = {}
    for name, record in encoded.items():
        with suppress(msgspec.DecodeError):
            records[name] = msgspec.msgpack.decode(record, type=PeerRecord)
    return records
