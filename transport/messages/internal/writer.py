"""Between the broker and the writer."""

from ....model.batch import Change
from ....model.dropped import Dropped
from ....model.files import FileName, Sealed
from ....model.grants import Roster
from ....model.state import End, JournalState
from ....model.status import Forecast
from ..client import Failure, Message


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


WriterMessage = (
    OpenTerm
    | Configure
    | Room
    | StatePage
    | RemovedPage
    | DroppedPage
    | NextPage
    | TermOpened
    | Append
    | Appended
    | WriteFailed
    | Confirm
    | PackingJob
    | Packed
    | SweepJob
    | Swept
    | Settle
    | GetOutlook
    | Prospects
    | Fence
    | Fenced
)
