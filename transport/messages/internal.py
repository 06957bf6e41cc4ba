"""What the processes of one node say to each other. They are always of one release."""

from collections.abc import Iterator, Sequence
from typing import Literal, Self

import msgspec

from ...model.audit import AuditRecord
from ...model.batch import Batch, Change, Control, Fetched, PeerRun
from ...model.cursor import Cursor
from ...model.dropped import Dropped
from ...model.files import FileName, Sealed
from ...model.filter import Filter
from ...model.grants import Roster
from ...model.ranges import Inventory
from ...model.state import End, JournalState
from ...model.status import Forecast
from ...model.taken import Claim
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
    drops: int = 0
    """These three say how much the broker knows of what is gone."""


class Configure(Message, tag=88):
    """The last good peers and policies. A broker hands them on to a writer that has restarted."""

    roster: Roster


class Room(Message, tag=89):
    excess: int
    """By how many bytes the journal is over its cap, while room is being made."""
    is_full: bool
    """No more can be made, because of what policies spare."""


class StatePage(Message, tag=75):
    """A part of the journal's state, for a new broker. `TermOpened` follows the last."""

    term: int
    part: JournalState


class RemovedPage(Message, tag=42):
    """A part of what retention has removed. The last names the oldest segment kept."""

    part: JournalState
    oldest_segment: int | None


class DroppedPage(Message, tag=90):
    """A part of what was dropped, up to drop number `drops`. The broker passes it to the reader."""

    drops: int
    part: Dropped


class NextPage(Message, tag=76):
    """The writer sends one page at a time, so that no other message waits behind many."""


class TermOpened(Message, tag=43):
    term: int
    end: End
    clock_offset_s: float | None = None
    """What the journal's clock is ahead of the machine's uptime."""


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
    shed: int = 0
    made_s: float = 0.0


class Packed(Message, tag=81):
    """Without a failure, the pack is ready to be swapped in. Answered with `Done`."""

    term: int
    job: int
    failure: Failure | None = None
    unpackable: FileName | None = None
    summary: JournalState | None = None


class SweepJob(Message, tag=91):
    term: int
    id: int
    sweep: bytes
    """Encoded, like the findings, since the broker only passes them on."""


class Swept(Message, tag=92):
    """Answered with `Done`."""

    term: int
    job: int
    findings: bytes | None = None
    has_failed: bool = False
    """With neither, the floor moved under it."""


class Settle(Message, tag=93):
    """Answered with `Done`: by the writer once all that is due has been dropped, and by the link
    once the journal says what each peer has taken."""


class GetOutlook(Message, tag=94):
    with_forecast: bool


class Prospects(Message, tag=95):
    near: int
    """The last sequence number that the node's own limits are near."""
    near_by_age: dict[float, int]
    """The same, for each age that a policy sets."""
    forecast: Forecast | None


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


class ReadLatest(Message, tag=96):
    """Like `ReadEvents`, for those that are their subject's latest."""

    filter: Filter
    after: int
    until: int
    max_events: int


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
    worn: list[str] = []
    """The channels on which events after its start have expired."""


class FindFirsts(Message, tag=97):
    """Where each channel's first `wanted` batch is, if that lies between two places."""

    wanted: bytes
    after: int
    until: int


class FirstsFound(Message, tag=98):
    seqs: dict[str, int]


class WeighTaken(Message, tag=99):
    """Adds up the bytes of a channel's oldest events that all of `claims` have taken."""

    channel: str
    claims: list[Claim]
    after: int
    until: int
    enough_bytes: int


class Weighed(Message, tag=100):
    bytes: int


class CountEvents(Message, tag=67):
    readers: list[tuple[Filter, int]]
    """For each, its filter and where it stands."""
    until: int


class Counted(Message, tag=68):
    counts: list[int | Failure]
    """For each reader, how many events wait for it, or why that cannot be told."""

    def each(self) -> Iterator[int]:
        for count in self.counts:
            if isinstance(count, Failure):
                raise count.error()
            yield count


class FindLast(Message, tag=52):
    """Finds the `count`th last event that matches, or the first of them if there are fewer."""

    filter: Filter
    count: int
    until: int


class FindLatest(Message, tag=101):
    channel: str
    subject: str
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


class RunSweep(Message, tag=102):
    number: int
    job: SweepJob


class Progress(Message, tag=79):
    is_done: bool
    outcome: Packed | Swept | None = None


class FloorMoved(Message, tag=59):
    """Retention removed what a query needed. Asking again will give the right answer or error."""


Lookup = (
    ReadEvents
    | ReadLatest
    | FindLatest
    | FindFirsts
    | WeighTaken
    | CountEvents
    | ReadBatches
    | FindSpans
    | FindLast
    | FindSince
    | FindPublish
    | FindGenerated
    | LoadIds
)
Chore = Index | Pack | RunSweep
Query = Lookup | Chore


class Read(Message, tag=60):
    oldest_segment: int
    end: End
    query: Query
    asker: str
    """Askers take turns."""
    drops: int = 0


# Broker and peer link


class Follow(Message, tag=61):
    """Asks for a `Feed`: right now, or once there is news."""

    wait: bool
    settle: bool = False
    """First drops all that is due, so that it is not offered."""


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
    dropped: Dropped | None = None
    superseded: Inventory | None = None
    """What a peer has named as such, and this node has not held."""
    names: dict[int, str] = {}
    """Of origins."""
    is_full: dict[str, bool] = {}
    """Channels that have begun or ceased to take no events."""
    declined: list[str] = []
    """In the answer to a `Store`: the channels of which it did not take all."""


class Store(Message, tag=63):
    """Answered, once it has committed, with a `Feed`."""

    batches: list[Batch]
    holes: Inventory = msgspec.field(default_factory=Inventory)
    controls: list[Control] = []
    runs: dict[int, PeerRun] = {}
    """By their places among all that was fetched. One list cannot hold both kinds."""
    superseded: Inventory = msgspec.field(default_factory=Inventory)
    names: dict[int, str] = {}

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


class Rename(Message, tag=123):
    """Asks the supervisor to run the node under this name from now on."""

    name: str


InternalMessage = (
    Rename
    | Join
    | Cancel
    | PageTaken
    | OpenTerm
    | StatePage
    | RemovedPage
    | DroppedPage
    | NextPage
    | Configure
    | Room
    | SweepJob
    | Swept
    | Settle
    | GetOutlook
    | Prospects
    | FindFirsts
    | FirstsFound
    | Weighed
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
