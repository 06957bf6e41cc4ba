"""Reads what a crash left, and changes nothing.

One group is in flight at a time, so only the last can be torn. A bad record is therefore a tear
only if it lies beyond everything known to be committed, and no later group starts after it.
Anything else is damage, which is reported and left as it was found.
"""

from dataclasses import dataclass
from itertools import pairwise

from ...model.batch import Change, Entry
from ...model.state import End, JournalState
from ..disk import Disk
from ..mark_and_fence import MARK, Mark
from ..record import FIRST, LAST, BadRecordError, find_header, read_records
from .segment import Header, Segment, corrupt, list_segments, segment_name


@dataclass(slots=True)
class Group:
    id: int
    start: int
    end: int
    changes: list[Change]


@dataclass(slots=True)
class Tail:
    """The newest segment, read to its last whole group."""

    state: JournalState
    first_group: int
    """The offset just past the checkpoint."""
    end: int
    """Where the groups that `state` includes end."""
    arrival_ms: int = 0
    undecided: Group | None = None
    """A whole final group that may have been acknowledged, or rejected."""

    def accept(self, group: Group) -> None:
        for change in group.changes:
            self.state.apply(change)
            if isinstance(change, Entry) and change.arrival_ms > self.arrival_ms:
                self.arrival_ms = change.arrival_ms
        self.end = group.end
        self.undecided = None


def kept_segments(disk: Disk, mark: Mark | None, committed: End) -> range:
    """The numbers of the segments that should be there."""
    found = list_segments(disk)
    oldest = mark.oldest_segment if mark else min(found, default=1)
    return range(oldest, max(oldest, committed.segment, *found) + 1)


def read_headers(disk: Disk, mark: Mark | None, committed: End) -> list[Header]:
    """The headers of the segments kept, having checked that each is there in its full length."""
    if mark and mark.repairing:
        raise corrupt(disk, MARK, 0, "a repair was interrupted")
    headers, sizes = [], []
    for number in kept_segments(disk, mark, committed):
        with Segment(disk, number) as segment:
            headers.append(segment.header)
            sizes.append(segment.file.size())
    for (header, following), size in zip(pairwise(headers), sizes, strict=False):
        if size < following.previous_size:
            what = f"the segment should be {following.previous_size} bytes long"
            raise corrupt(disk, segment_name(header.number), size, what)
    return headers


def read_tail(segment: Segment, committed: End) -> Tail:
    state, start = segment.checkpoint()
    tail = Tail(state, start, start)
    size = segment.file.size()
    changes: list[Change] = []
    stop = size
    try:
        for record in read_records(segment.file, segment.salt, start, size):
            if tail.undecided:
                tail.accept(tail.undecided)  # A group is written only once the last has committed.
            if record.body is not None and not isinstance(record.body, JournalState):
                changes.append(record.body)
            if record.flags & LAST:
                tail.undecided = Group(record.group, start, record.end, changes)
                start, changes = record.end, []
    except BadRecordError as bad:
        stop = bad.offset
    if End(segment.number, start) < committed:
        raise segment.corrupt(stop, "an acknowledged record is damaged or cut short")
    if find_header(segment.file, segment.salt, start + 1, size, FIRST) is not None:
        raise segment.corrupt(stop, "a record is damaged")
    if tail.undecided and End(segment.number, start) <= committed:
        tail.accept(tail.undecided)
    return tail
