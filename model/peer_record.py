"""What a node keeps in its journal about a peer, as a control record.

Backfill does not depend on it. It lets `status` say when a peer was last seen, and the audit say
what retention removed before the peer had taken it, even after a restart.
"""

import msgspec
from msgspec import Struct

PEERS = "peers"


class PeerRecord(Struct, frozen=True, array_like=True):
    key: str
    taken: int = 0
    """The peer holds all that this node could send it up to this sequence number."""
    audited: int = 0
    """Retention has been checked against `taken` up to this sequence number."""
    last_seen: float | None = None

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)


decode_peer_record = msgspec.msgpack.Decoder(PeerRecord).decode
