"""What a journal holds: batches of events, and the few changes that are not events."""

from collections.abc import Collection
from typing import Self

from msgspec import Struct, field, msgpack

from .ranges import Inventory, Span
from .stamps import stamp_in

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
    """Its stamp, and optional fields of later releases. They are relayed untouched."""

    @property
    def size(self) -> int:
        """About as many bytes as it takes in a message."""
        size = len(self.payload) + len(self.channel) + len(self.origin_name) + 32
        for key, value in self.extras.items():
            size += len(key.encode()) + len(value) + 4
        return size

    @property
    def stamp(self) -> int:
        return stamp_in(self.extras)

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
    is_late: bool = False
    """Whether an earlier entry of its channel may have a stamp that is as high."""

    @property
    def last(self) -> int:
        return self.seq + self.batch.count - 1

    @property
    def channels(self) -> Collection[str]:
        return (self.batch.channel,)


class Run(Struct, tag=5, array_like=True, gc=False):
    """Entries that follow one another, but for those that were dropped, compressed together."""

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
    is_late: bool = False
    """With `arrived`: said of all its entries."""
    gaps: int = 0
    """How many sequence numbers from `seq` to `last` were dropped."""

    @property
    def last(self) -> int:
        return self.seq + self.count + self.gaps - 1


class Tally(Struct, array_like=True, gc=False):
    """Of one channel. Events that are gone still count."""

    last: int = 0
    """The last sequence number."""
    events: int = 0
    """How many were delivered."""
    bytes: int = 0
    """Of their payloads, as published."""
    stamp: int = 0
    """The highest."""
    arrival_ms: int = 0
    """Of the last."""


class PeerRun(Struct, tag=8, array_like=True):
    """A run that a peer sent, journalled in place of its entries. None has a given id."""

    run: Run
    held: Inventory
    tallies: dict[str, Tally]
    """Each `last` is an offset in the run."""
    size: int
    """About as many bytes as its batches take."""
    names: dict[int, str]
    """Of its origins."""
    first_stamps: dict[str, int]
    """For each channel. 0 unless each of its stamps is higher than the one before."""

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
        return self.tallies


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
    names: dict[int, str] = {}
    """Of their origins, as far as they are known."""
    superseded: Inventory = field(default_factory=Inventory)
    """These are no holes, since this node has what came in their place."""


class Gap(Struct, tag=4, array_like=True, frozen=True, gc=False):
    """Sequence numbers whose records were damaged, and set aside by a repair."""

    first: int
    last: int
    repair: int
    """Which repair found it, counting from 1."""


Fetched = Batch | PeerRun
Stored = Entry | PeerRun
Change = Entry | PeerRun | Control | Holes | Gap
