"""Checks every committed byte of a journal. It changes nothing, and a writer may be running."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ..model.batch import Entry
from ..model.columns import labels_of
from ..model.errors import JournalCorruptError
from ..model.state import End, JournalState
from .disk import Disk
from .mark_and_fence import FENCE, MARK, read_fence, read_mark
from .scan import Damage, scan
from .tail.recovery import kept_segments, read_tail
from .tail.segment import HEADER_BYTES, Header, Segment, corrupt

Progress = Callable[[int, int], object]
"""Told how many segments are done, and how many there are."""


@dataclass(slots=True)
class Findings:
    segments: int = 0
    events: int = 0
    bytes: int = 0
    faults: list[JournalCorruptError] = field(default_factory=list)


def verify(disk: Disk, committed: End | None, progress: Progress) -> Findings:
    """`committed` is a running broker's committed end. Without one, no writer may be running."""
    findings, mark = Findings(), read_mark(disk)
    if mark and mark.repairing:
        findings.faults.append(corrupt(disk, MARK, 0, "a repair was interrupted"))
    durable = mark.end if mark else End(0, 0)
    numbers = kept_segments(disk, mark, durable)
    if committed:
        numbers = range(numbers.start, committed.segment + 1)
    for number in numbers:
        progress(number - numbers.start, len(numbers))
        try:
            with Segment(disk, number) as segment:
                if number < numbers[-1]:
                    _check_sealed(segment, _header(disk, number + 1), findings)
                elif committed:
                    _check(segment, committed.offset, findings)
                else:
                    _check_newest(disk, segment, durable, findings)
        except JournalCorruptError as error:
            moved = read_mark(disk)
            if not (moved and number < moved.oldest_segment):  # Retention may have come by.
                findings.faults.append(error)
    return findings


def _header(disk: Disk, number: int) -> Header | None:
    try:
        with Segment(disk, number) as segment:
            return segment.header
    except JournalCorruptError:
        return None


def _check_sealed(segment: Segment, following: Header | None, findings: Findings) -> None:
    faults = len(findings.faults)
    head = _check(segment, following.previous_size if following else segment.file.size(), findings)
    if following and following.head != head and len(findings.faults) == faults:
        raise segment.corrupt(following.previous_size, "the next segment does not follow this one")


def _check_newest(disk: Disk, segment: Segment, durable: End, findings: Findings) -> None:
    tail = read_tail(segment, durable)
    end = tail.end
    if tail.undecided:
        fenced = read_fence(disk)
        if not fenced:
            raise corrupt(disk, FENCE, 0, "the file is missing or damaged")
        if tail.undecided.id not in fenced:
            end = tail.undecided.end
    _check(segment, end, findings)


def _check(segment: Segment, end: int, findings: Findings) -> int:
    """Returns the last sequence number."""
    findings.segments += 1
    findings.bytes += end
    state = JournalState(segment.header.head)
    for found in scan(segment.file, segment.salt, HEADER_BYTES, end):
        if isinstance(found, Damage):
            what = f"{found.end - found.start} bytes are damaged or missing"
            findings.faults.append(segment.corrupt(found.start, what))
        elif found.body is not None and not isinstance(found.body, JournalState):
            state.apply(found.body)
            if isinstance(found.body, Entry):
                labels_of(found.body.batch)
                findings.events += found.body.batch.count - len(found.body.hidden)
    return state.head
