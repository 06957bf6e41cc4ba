"""What two nodes say to each other. Both sides speak the same messages, whichever dialled."""

import msgspec

from ...model.ranges import Inventory
from .client import Count, Message


class Greet(Message, tag=30):
    version: str
    instance: int
    """Drawn when a node starts, so that two nodes with one key can be told apart."""
    send: tuple[str, ...]
    receive: tuple[str, ...]
    features: tuple[str, ...] = ()


class Notice(Message, tag=31):
    """What changed since the last notice. The first says everything; an empty one is a ping."""

    head: Count
    """With this notice, the sender has offered all that it holds up to this place."""
    position: Count
    """The sender holds all that the receiver offered up to this place in the receiver's journal."""
    seen: Count | None
    """How many events the sender has been offered, once it has had a notice..."""
    lacking: Count
    """...and how many of those it still lacks."""
    offered: Inventory = msgspec.field(default_factory=Inventory)
    gone: Inventory = msgspec.field(default_factory=Inventory)
    """Events that the sender knows of, and cannot serve."""
    flush: Count = 0
    """Asks for a notice that covers all that the receiver has committed by now."""
    flushed: Count = 0


class Ask(Message, tag=32):
    """Asks for the `wanted` batches that lie between two places in the responder's journal."""

    wanted: Inventory
    after: Count
    until: Count
    max_bytes: Count


class Batches(Message, tag=33):
    batches: bytes
    position: Count
    truncated: bool


class Bye(Message, tag=34):
    reason: str


PeerMessage = Greet | Notice | Ask | Batches | Bye
