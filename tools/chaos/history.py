"""What happened in a run, as clients saw it: what they were told, and what they were given."""

from enum import StrEnum

from msgspec import Struct


class Outcome(StrEnum):
    ACKNOWLEDGED = "acknowledged"
    REJECTED = "rejected"
    UNKNOWN = "unknown"


class Sent(Struct, frozen=True, gc=False):
    """One event of one publish."""

    label: str
    """Unique even when an id is published again, so a delivery tells which try was stored."""
    checksum: int
    id: str | None = None
    """None if it was generated, and the publish was rejected."""
    cursor: str | None = None
    """From the receipt, if there was one."""
    subject: str | None = None


class Publish(Struct, frozen=True, gc=False):
    """One call, and its answer. A publisher makes one call at a time."""

    node: str
    publisher: str
    serial: int
    """Counts up for each publisher. A try at publishing the same events again repeats it."""
    channel: str
    events: tuple[Sent, ...]
    outcome: Outcome
    error: str | None = None
    answers: str | None = None
    """The label of an event that the publisher had seen on this channel."""


class Delivery(Struct, frozen=True, gc=False):
    label: str
    checksum: int
    id: str
    cursor: str
    channel: str


class Feed(Struct, frozen=True):
    """All that one live subscriber was given, on one kept channel or on all of them."""

    channel: str | None
    deliveries: list[Delivery]


class NodeHistory(Struct, frozen=True):
    node: str
    replay: list[Delivery]
    feeds: list[Feed]


class PolicyHistory(Struct, frozen=True):
    """One node's account of the channels that lose events by design."""

    node: str
    peers: list[str]
    paged: list[Delivery]
    """All that its consumer of alarms was given."""
    left: list[Delivery]
    """What it still had at the end, once retention had had its time."""
    latest: dict[str, str]
    """For each subject, a label."""


class ViolationKind(StrEnum):
    LOST = "lost"
    SPARED_REMOVED = "spared_removed"
    NOT_REMOVED = "not_removed"
    REJECTED_SEEN = "rejected_seen"
    DUPLICATED = "duplicated"
    NEVER_PUBLISHED = "never_published"
    ALTERED = "altered"
    CURSOR_MOVED = "cursor_moved"
    BATCH_BROKEN = "batch_broken"
    OUT_OF_ORDER = "out_of_order"
    REPLY_TOO_EARLY = "reply_too_early"
    LIVE_DIFFERS = "live_differs"
    DIVERGED = "diverged"
    NOTHING_ACKNOWLEDGED = "nothing_acknowledged"
    NOT_RECOVERED = "not_recovered"
    UNEXPECTED_ERROR = "unexpected_error"


class Violation(Struct, frozen=True):
    kind: ViolationKind
    node: str | None
    detail: str
