"""Reads what a crash left, and changes nothing.

One group is in flight at a time, so only the last can be torn. A bad record is therefore a tear
only if it lies beyond everything known to be committed, and no later group starts after it.
Anything else is damage, which is reported and left as it was found.
"""

from dataclasses import dataclass
from typing import Self

from ...model.batch import Change, Entry, Stored
from ...model.files import FileName
from ...model.state import End, JournalState
from ..disk import Disk
from ..files import covering, list_all, segment_file
from ..mark_and_fence import Mark
from ..record import FIRST, LAST, BadRecordError, find_header, read_records
from .segment import Segment

_RUN_BYTES = 4096
"""So much of a peer's run takes about as long to recover and to index as one entry."""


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
    summary: JournalState
    """What this segment's groups did to the state."""
    first_group: int
    end: int
    """Where the groups that `state` includes end."""
    entries: int = 0
    arrival_ms: int = 0
    undecided: Group | None = None
    """A whole final group that may have been acknowledged, or rejected."""

    @classmethod
    def after(cls, state: JournalState, first_group: int) -> Self:
        return cls(state, JournalState(state.head), first_group, first_group)

    @property
    def is_empty(self) -> bool:
        return self.end == self.first_group

    def accept(self, group: Group) -> None:
        for change in group.changes:
            self.state.apply(change)
            self.summary.note(change)
            if isinstance(change, Stored):
                self.entries += 1 if isinstance(change, Entry) else 1 + change.size // _RUN_BYTES
                self.arrival_ms = max(self.arrival_ms, change.arrival_ms)
        self.end = group.end
        self.undecided = None


def kept_files(disk: Disk, mark: Mark | None, committed: End) -> list[FileName]:
    """The files that should be there. The last is the tail."""
    found = list_all(disk)
    oldest = mark.oldest_segment if mark else min((name.first for name in found), default=1)
    names = list(covering(found, oldest, max(oldest, committed.segment)))
    return [*names, segment_file(names[-1].last + 1)] if names[-1].is_pack else names


def read_tail(segment: Segment, state: JournalState, committed: End) -> Tail:
    """`state` is that before the segment."""
    tail = Tail.after(state, start := segment.first_group())
    size = segment.file.size()
    changes: list[Change] = []
    stop = size
    try:
        for record in read_records(segment.file, segment.salt, start, size):
            if tail.undecided:
                tail.accept(tail.undecided)  # A group is written only once the last has committed.
            if isinstance(record.body, Change):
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
