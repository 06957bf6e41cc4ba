"""What a journal holds: batches of events, and the few changes that are not events."""

from collections.abc import Collection
from typing import Self

from msgspec import Struct, msgpack

from .ranges import Inventory, Span

PLAIN = 0
"""The codec of a payload that is not compressed."""


class Batch(Struct, array_like=True, omit_defaults=True, gc=False):
    """The events of one publish. It is the same, byte for byte, on every node that holds it."""

    channel: str
    origin_id: int
    origin_name: str
    first: int
    """The first event's number. Numbers count from 1 for each channel and origin."""
    count: int
    payload: bytes
    codec: int = PLAIN
    extras: dict[str, bytes] = {}
    """Optional fields of later releases, such as a signature. They are relayed untouched."""

    @property
    def size(self) -> int:
        """About as many bytes as it takes in a message."""
        size = len(self.payload) + len(self.channel) + len(self.origin_name) + 32
        return size + len(msgpack.encode(self.extras)) if self.extras else size

    @property
    def span(self) -> Span:
        return self.channel, self.origin_id, self.first, self.first + self.count


class Entry(Struct, tag=1, array_like=True, omit_defaults=True, gc=False):
    """A batch in one node's journal, with what is local to that node."""

    seq: int
    epoch: int
    arrival_ms: int
    batch: Batch
    id_digests: bytes = b""
    """What deduplication remembers of each id that a caller gave."""
    hidden: tuple[int, ...] = ()
    """Offsets of events that another origin delivered first. They are kept only for relay."""
    left_out: dict[int, int] = {}
    """For each duplicate that the publish had, its offset there and the original's `seq`."""
    publisher: str | None = None
    """Whose token it has: the start of a remote client's key, or empty for the node's owner.
    None if a peer sent it, or release 1 stored it."""

    @property
    def last(self) -> int:
        return self.seq + self.batch.count - 1

    @property
    def channels(self) -> Collection[str]:
        return (self.batch.channel,)


class Run(Struct, tag=5, array_like=True, gc=False):
    """Entries that follow one another, compressed together."""

    seq: int
    count: int
    events: bytes
    """Compressed: a table, or if `batches` is empty, one entry."""
    batches: bytes
    """Compressed: what a table lacks to be entries again. Clients never see it."""
    id_digests: bytes
    arrived: tuple[int, int] | None = None
    """If a peer made it: the epoch and the time of its arrival here. Whatever is compressed in it
    that was local to that peer is then void."""

    @property
    def last(self) -> int:
        return self.seq + self.count - 1


class PeerRun(Struct, tag=8, array_like=True):
    """A run that a peer sent, journalled in place of its entries. None has a given id."""

    run: Run
    held: Inventory
    lasts: dict[str, int]
    """The offset of each channel's last event."""
    size: int
    """About as many bytes as its batches take."""

    @property
    def count(self) -> int:
        return self.run.count

    @property
    def epoch(self) -> int:
        return (self.run.arrived or (0, 0))[0]

    @property
    def arrival_ms(self) -> int:
        return (self.run.arrived or (0, 0))[1]

    @property
    def seq(self) -> int:
        return self.run.seq

    @property
    def last(self) -> int:
        return self.run.last

    @property
    def channels(self) -> Collection[str]:
        return self.lasts


class Control(Struct, tag=2, array_like=True, gc=False):
    """Sets or removes one key of local state. It takes no cursor, and is not replicated."""

    table: str
    key: str
    value: bytes | None

    @classmethod
    def of(cls, table: str, key: str, record: Struct | None) -> Self:
        return cls(table, key, None if record is None else msgpack.encode(record))


class Holes(Struct, tag=3, array_like=True):
    """Events that are known to exist, and that this node lacks."""

    missing: Inventory


class Gap(Struct, tag=4, array_like=True, frozen=True, gc=False):
    """Sequence numbers whose records were damaged, and set aside by a repair."""

    first: int
    last: int
    repair: int
    """Which repair found it, counting from 1."""


Fetched = Batch | PeerRun
Stored = Entry | PeerRun
Change = Entry | PeerRun | Control | Holes | Gap
