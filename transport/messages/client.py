"""What clients and a node say to each other. Tags are part of the protocol, and never change."""

from typing import Annotated, ClassVar, Self

from msgspec import Meta, Struct

from ...model.channels import ChannelRow
from ...model.cursor import Cursor
from ...model.errors import (
    ERRORS_BY_CODE,
    CursorExpiredError,
    InvalidCursorError,
    TidelogError,
)
from ...model.filter import Filter
from ...model.status import NodeStatus, Trimmed
from .features import COPIES, POLICIES

Count = Annotated[int, Meta(ge=0, le=1 << 62)]
Seconds = Annotated[float, Meta(ge=0, le=1e12)]


class Message(Struct, array_like=True, omit_defaults=True, gc=False):
    """A later release may add fields at the end. An earlier one ignores them."""

    feature: ClassVar[str | None] = None
    """What the receiver must have listed, if release 1 does not know this message."""


class Failure(Message, tag=0):
    code: str
    message: str
    cursor: str | None = None

    @classmethod
    def of(cls, error: TidelogError) -> Self:
        if isinstance(error, CursorExpiredError):
            return cls(error.code, str(error), error.oldest_available_cursor)
        if isinstance(error, InvalidCursorError):
            return cls(error.code, str(error), error.last_valid_cursor)
        return cls(error.code, str(error))

    def error(self) -> TidelogError:
        kind = ERRORS_BY_CODE.get(self.code, TidelogError)
        if self.cursor and (kind is CursorExpiredError or kind is InvalidCursorError):
            return kind(self.message, self.cursor)
        return kind(self.message)


class Done(Message, tag=1):
    trimmed: Trimmed | None = None
    """In the answer to a `Trim`, unless from release 1."""


class Hello(Message, tag=2):
    version: str


class Welcome(Message, tag=3):
    version: str
    head: Cursor | None
    """None while the node is still reading its journal."""
    features: tuple[str, ...] = ()


class Publish(Message, tag=4):
    channel: str
    count: Count
    payload: bytes
    since: Cursor | None
    """A head known before the first try. If this publish was stored, it was stored after that."""
    retry: bool = False
    """Whether an earlier try may have been stored."""
    expect: str | None = None
    is_dead: bool = False
    """An event that was stored once, and is being set aside. No setting may refuse it now."""


class Stored(Message, tag=5):
    head: Cursor
    first: Cursor | None
    """The first event that was not a duplicate. The others follow it."""
    duplicates: dict[int, Cursor] = {}
    """For each duplicate, its offset in the publish and the original's cursor."""


class Stale(Message, tag=6):
    """A first try's `since` was too old to check cheaply. Send it again with this one."""

    head: Cursor


class Locate(Message, tag=7):
    """Fixes where reading starts. With none of `after`, `since_ms` and `last`, that is now."""

    filter: Filter
    after: str | None = None
    since_ms: int | None = None
    last: Count | None = None


class Located(Message, tag=8):
    cursor: str
    head: Count
    repairs: Count
    """The repairs and drops that are older than this reader, and so no loss to it."""
    lost_ms: int | None = None
    """A hint that events after `since_ms` are gone, and when the last of them arrived."""


class Poll(Message, tag=9):
    filter: Filter
    after: str
    max_events: Count
    """A hint: the page ends with the batch that reaches it."""
    wait_s: Seconds = 0.0
    repairs: Count = 0
    until: Count | None = None
    takes_tables: bool = False
    """A hint that the page may hold tables, and over a network may be compressed."""


class PollLatest(Poll, tag=87):
    """For the events that are their subject's latest now. With `until`, no cursor expires.

    A reader asks for the feature once, when it opens, and not for every page.
    """


class Events(Message, tag=10):
    slices: bytes
    cursor: str
    truncated: bool
    repairs: Count = 0
    is_compressed: bool = False


class GetStatus(Message, tag=11):
    """Both fields are hints. Release 1 lists every channel at once."""

    after: str | None = None
    """Asks for a page of the channels whose names follow this."""
    channels: bool = True


class Status(Message, tag=12):
    part: NodeStatus
    more: bool = False


class PageChannels(Message, tag=103):
    feature = POLICIES

    after: str


class Channels(Message, tag=104):
    channels: list[ChannelRow]
    more: bool = False


class GetPeers(Message, tag=13):
    pass


class Sync(Message, tag=14):
    peer: str | None
    timeout_s: Seconds


class Synced(Message, tag=15):
    level: list[str]
    unreached: dict[str, str]
    """For each peer that is not level, the reason."""
    unshared: list[str]
    """Channels that hold events, and flow to none of these peers."""


class AwaitCopies(Message, tag=82):
    """Answered once `copies` nodes have the events between two cursors, or else at the timeout."""

    feature = COPIES

    channel: str
    first: Cursor
    last: Cursor
    copies: Count
    timeout_s: Seconds


class Copied(Message, tag=83):
    copies: int


class Trim(Message, tag=16):
    before_ms: int


class GetAudit(Message, tag=17):
    pass


class AuditLines(Message, tag=18):
    lines: list[str]


ClientMessage = (
    Failure
    | Done
    | Hello
    | Welcome
    | Publish
    | Stored
    | Stale
    | Locate
    | Located
    | Poll
    | PollLatest
    | Events
    | PageChannels
    | Channels
    | GetStatus
    | Status
    | GetPeers
    | Sync
    | Synced
    | AwaitCopies
    | Copied
    | Trim
    | GetAudit
    | AuditLines
)
