"""Between the broker and the reader."""

from collections.abc import Iterator

from ....model.cursor import Cursor
from ....model.filter import Filter
from ....model.ranges import Inventory
from ....model.state import End
from ....model.taken import Claim
from ..client import Failure, Message
from .writer import Packed, PackingJob, SweepJob, Swept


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


ReaderMessage = (
    EventsRead
    | ReadBatches
    | FindSpans
    | SpansFound
    | FindFirsts
    | FirstsFound
    | Weighed
    | Counted
    | Found
    | IdDigests
    | Progress
    | FloorMoved
    | Read
)
