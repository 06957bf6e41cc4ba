"""What the service gives its clients, in all."""

from typing import Self

from msgspec import Struct

from ...model.limits import KIB, MIB

MAX_BODY_BYTES = 16 * MIB
PIECE_BYTES = 16 * KIB
"""Bytes move in pieces of this size. A connection may hold one without asking for room, so small
publishes and small pages never wait for large ones."""

READS_AT_ONCE = 8
"""A page arrives before there is room for it, so only this many are asked for at one time."""

CONSUMER_CHANGES_AT_ONCE = 8

_OWN_DESCRIPTORS = 128
"""For the connections to the node, of which publishes take up to 64, and for the process itself."""
_MOST_CONNECTIONS = 5000


class Limits(Struct, frozen=True):
    connections: int
    upload_bytes: int = 128 * MIB
    page_bytes: int = 128 * MIB
    report_bytes: int = 32 * MIB
    patience_s: float = 60.0
    """The longest that a client may take over a request's head, or over one piece."""
    crowded_patience_s: float = 1.0
    """The same, while others wait for what that client holds."""
    turn_s: float = 5.0
    """The longest that a request waits for its turn, for room, or for the node."""
    keep_alive_s: float = 10.0

    @classmethod
    def for_descriptors(cls, limit: int) -> Self:
        return cls(min(max(limit - _OWN_DESCRIPTORS, limit // 4), _MOST_CONNECTIONS))

    @property
    def followers(self) -> int:
        """Streams and waiting reads stay for long, so they may not take every connection."""
        return self.connections * 4 // 5
