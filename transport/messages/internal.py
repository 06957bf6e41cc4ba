"""What the processes of one node say to each other. They are always of one release."""

from typing import Literal

import msgspec

from ...model.audit import AuditRecord
from ...model.batch import Batch, Change, Control
from ...model.filter import Filter
from ...model.ranges import Inventory
from ...model.state import End, JournalState
from .client import Failure, Message
from .peer import Ask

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


class Retained(Message, tag=42):
    oldest_segment: int
    removed: JournalState


class TermOpened(Message, tag=43):
    term: int
    end: End
    retained: Retained
    state: JournalState | None
    """Only for a new broker."""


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


class EventsRead(Message, tag=51):
    slices: bytes
    count: int
    position: int
    truncated: bool


class CountEvents(Message, tag=67):
    filter: Filter
    after: int
    until: int


class Counted(Message, tag=68):
    count: int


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
    after: int


class FindGenerated(Message, tag=64):
    """Makes digests for the generated ids of the publishes that had these tokens."""

    channel: str
    tokens: set[str]
    after: int


class Found(Message, tag=55):
    seq: int | None
    left_out: dict[int, int] = {}


class LoadIds(Message, tag=56):
    count: int
    until: int


class IdDigests(Message, tag=57):
    digests: bytes


class IndexRecent(Message, tag=58):
    pass


class FloorMoved(Message, tag=59):
    """Retention removed what a query needed. Asking again will give the right answer or error."""


Query = (
    ReadEvents
    | CountEvents
    | Ask
    | FindLast
    | FindSince
    | FindPublish
    | FindGenerated
    | LoadIds
    | IndexRecent
)


class Read(Message, tag=60):
    oldest_segment: int
    end: End
    query: Query


# Broker and peer link


class Follow(Message, tag=61):
    """Asks for a `Feed`: right now, or once there is news."""

    wait: bool


class Feed(Message, tag=62):
    """What was committed since the last feed. A link's first feed has everything."""

    head: int
    held: Inventory
    holes: Inventory
    removed: JournalState | None = None
    """All that retention has removed, when that has changed."""
    peers: dict[str, bytes] | None = None
    """In the first feed: what was last recorded about each peer."""


class Store(Message, tag=63):
    """Answered, once it has committed, with a `Feed`."""

    batches: list[Batch]
    holes: Inventory = msgspec.field(default_factory=Inventory)
    controls: list[Control] = []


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
    | Retained
    | TermOpened
    | Append
    | Appended
    | WriteFailed
    | Confirm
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
