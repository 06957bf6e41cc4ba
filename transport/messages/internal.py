"""What the processes of one node say to each other. They are always of one release."""

from collections.abc import Sequence
from typing import Literal, Self

import msgspec

from ...model.audit import AuditRecord
from ...model.batch import Batch, Change, Control, Fetched, PeerRun
from ...model.cursor import Cursor
from ...model.files import FileName, Sealed
from ...model.filter import Filter
from ...model.ranges import Inventory
from ...model.state import End, JournalState
from .client import Failure, Message

Role = Literal["broker", "writer", "reader", "peer-link"]


class Join(Message, tag=40):
    """An actor's first message on a new connection to the broker."""

    role: Role
    at: float
    """By the machine's monotonic clock. A dead actor's message can arrive after its successor's."""


class Cancel(Message, tag=73):
    """Whoever made the request with this id has gone, so it needs no answer."""

    id: int


# Broker and writer


class OpenTerm(Message, tag=41):
    term: int
    committed: End | None
    """None from a new broker, which knows nothing yet."""
    oldest_segment: int = 0
    floor: int = 0
    """These two say how much the broker knows of what retention has removed."""


class StatePage(Message, tag=75):
    """A part of the journal's state, for a new broker. `TermOpened` follows the last."""

    term: int
    part: JournalState


class RemovedPage(Message, tag=42):
    """A part of what retention has removed. The last names the oldest segment kept."""

    part: JournalState
    oldest_segment: int | None


class NextPage(Message, tag=76):
    """The writer sends one page at a time, so that no other message waits behind many."""


class TermOpened(Message, tag=43):
    term: int
    end: End


class Append(Message, tag=44):
    """Also confirms the group before it."""

    term: int
    group: int
    changes: list[Change]


class Appended(Message, tag=45):
    term: int
    group: int
    end: End


class WriteFailed(Message, tag=46):
    term: int
    reason: str


class Confirm(Message, tag=47):
    term: int
    group: int


class PackingJob(Message, tag=80):
    term: int
    id: int
    files: list[Sealed]
    needs_summary: bool


class Packed(Message, tag=81):
    """Without a failure, the pack is ready to be swapped in. Answered with `Done`."""

    term: int
    job: int
    failure: Failure | None = None
    unpackable: FileName | None = None
    summary: JournalState | None = None


class Fence(Message, tag=48):
    group: int


class Fenced(Message, tag=49):
    group: int
    written: bool


# Broker and reader


class ReadEvents(Message, tag=50):
    filter: Filter
    after: int
    until: int
    max_events: int
    takes_tables: bool = False


class EventsRead(Message, tag=51):
    slices: bytes
    count: int
    position: int
    truncated: bool


class ReadBatches(Message, tag=77):
    """A peer's `Ask`, on its way from the link."""

    wanted: bytes
    """An encoded inventory. It grows with the node, so the broker does not always look inside."""
    after: int
    until: int
    max_bytes: int
    takes_runs: bool = False
    offered: bytes | None = None
    """For a push: an encoded inventory of what is to be named between the batches. The page is
    then all or nothing."""


class FindSpans(Message, tag=84):
    """What came on these channels between two places. Fails if that cannot be told."""

    channels: list[str]
    after: int
    until: int
    witness: Cursor | None
    """Of a peer's bookmark, if `after` is one."""
    most_spans: int | None
    """If given, it may stop short."""


class SpansFound(Message, tag=85):
    spans: Inventory
    position: int


class CountEvents(Message, tag=67):
    readers: list[tuple[Filter, int]]
    """For each, its filter and where it stands."""
    until: int


class Counted(Message, tag=68):
    counts: list[int | Failure]
    """For each reader, how many events wait for it, or why that cannot be told."""


class FindLast(Message, tag=52):
    """Finds the `count`th last event that matches, or the first of them if there are fewer."""

    filter: Filter
    count: int
    until: int


class FindSince(Message, tag=53):
    since_ms: int
    until: int


class FindPublish(Message, tag=54):
    channel: str
    token: str
    publisher: str
    after: int


class FindGenerated(Message, tag=64):
    """Makes digests for the events that were generated these ids."""

    channel: str
    ids: set[str]
    after: int


class Found(Message, tag=55):
    seq: int | None
    left_out: dict[int, int] = {}


class LoadIds(Message, tag=56):
    """Asks for the last `count` digests up to `until`."""

    count: int
    until: int


class IdDigests(Message, tag=57):
    digests: bytes


class Index(Message, tag=58):
    """Answered with `Progress`, like `Pack`. Ask again until it is done."""

    files_changed: bool


class Pack(Message, tag=78):
    number: int
    job: PackingJob


class Progress(Message, tag=79):
    is_done: bool
    packed: Packed | None = None


class FloorMoved(Message, tag=59):
    """Retention removed what a query needed. Asking again will give the right answer or error."""


Lookup = (
    ReadEvents
    | CountEvents
    | ReadBatches
    | FindSpans
    | FindLast
    | FindSince
    | FindPublish
    | FindGenerated
    | LoadIds
)
Query = Lookup | Index | Pack


class Read(Message, tag=60):
    oldest_segment: int
    end: End
    query: Query
    asker: str
    """Askers take turns."""


# Broker and peer link


class Follow(Message, tag=61):
    """Asks for a `Feed`: right now, or once there is news."""

    wait: bool


class Past(msgspec.Struct, array_like=True):
    """How a link finds the journal."""

    peers: dict[str, bytes] = {}
    """What was last recorded about each."""
    head: Cursor = Cursor(0, 0)
    epoch: int = 0
    """This broker's, and so the origin of what is published here from now on."""


class Feed(Message, tag=62):
    """What was committed since the last feed. A link's first feed has everything.

    A large one comes in pages, and means nothing until the last of them.
    """

    head: int
    held: Inventory = msgspec.field(default_factory=Inventory)
    holes: Inventory = msgspec.field(default_factory=Inventory)
    removed: JournalState | None = None
    """What retention has removed since."""
    past: Past | None = None
    """In the first feed."""
    more: bool = False


class Store(Message, tag=63):
    """Answered, once it has committed, with a `Feed`."""

    batches: list[Batch]
    holes: Inventory = msgspec.field(default_factory=Inventory)
    controls: list[Control] = []
    runs: dict[int, PeerRun] = {}
    """By their places among all that was fetched. One list cannot hold both kinds."""

    @classmethod
    def of(cls, fetched: Sequence[Fetched]) -> Self:
        runs = {at: one for at, one in enumerate(fetched) if isinstance(one, PeerRun)}
        return cls([one for one in fetched if isinstance(one, Batch)], runs=runs)

    def fetched(self) -> list[Fetched]:
        fetched: list[Fetched] = [*self.batches]
        for at, run in self.runs.items():
            fetched.insert(at, run)
        return fetched


class PageTaken(Message, tag=74):
    """The link has read an `Events`, so those bytes no longer wait in the socket between them."""

    size: int


# Broker and commands that read its files


class GetCommittedEnd(Message, tag=65):
    pass


class CommittedEnd(Message, tag=66):
    end: End


# Actors and supervisor


class Beat(Message, tag=71):
    role: Role
    pid: int
    state: Literal["starting", "running", "stalled"]
    address: str | None = None
    dropped: int = 0
    """Audit records that the actor had no room for, since its last beat."""


class Fatal(Message, tag=72):
    """The node must stop, because a restart would meet the same failure."""

    failure: Failure


InternalMessage = (
    Join
    | Cancel
    | PageTaken
    | OpenTerm
    | StatePage
    | RemovedPage
    | NextPage
    | ReadBatches
    | FindSpans
    | SpansFound
    | TermOpened
    | Append
    | Appended
    | WriteFailed
    | Confirm
    | PackingJob
    | Packed
    | Progress
    | Fence
    | Fenced
    | EventsRead
    | Counted
    | Found
    | IdDigests
    | FloorMoved
    | Read
    | Follow
    | Feed
    | Store
    | GetCommittedEnd
    | CommittedEnd
    | AuditRecord
    | Beat
    | Fatal
)
