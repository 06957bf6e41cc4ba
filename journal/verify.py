"""Checks every committed byte of a journal. It changes nothing, and a writer may be running."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ..model.batch import Entry, Gap, PeerRun, Run
from ..model.columns import labels_of
from ..model.dropped import Dropped
from ..model.errors import JournalCorruptError
from ..model.files import FileName, Header
from ..model.run import BadRunError, OpenRun
from ..model.state import End, JournalState
from .disk import Disk
from .files import MissingFileError, corrupt
from .history import pack
from .history.pack import Pack, open_file
from .mark_and_fence import FENCE, MARK, read_fence, read_mark
from .scan import Damage, scan
from .state_log import COPIES, StateLog
from .tail.recovery import kept_files, read_tail
from .tail.segment import HEADER_BYTES, Segment

Progress = Callable[[int, int], object]
"""Told how many segments are done, and how many there are."""

_LISTINGS = 3


@dataclass(slots=True)
class Findings:
    segments: int = 0
    events: int = 0
    bytes: int = 0
    faults: list[JournalCorruptError] = field(default_factory=list)


def verify(disk: Disk, committed: End | None, progress: Progress) -> Findings:
    """`committed` is a running broker's committed end. Without one, no writer may be running."""
    mark = read_mark(disk)
    check = _Check(disk, committed, mark.end if mark else End(0, 0))
    if mark and mark.repairing:
        check.findings.faults.append(corrupt(disk, MARK, 0, "a repair was interrupted"))
    names = kept_files(disk, mark, check.durable)
    first, last = names[0].first, committed.segment if committed else names[-1].last
    check.state_log(names)
    done, misses = first - 1, 0
    while done < last:
        for name, following in zip(names, [*names[1:], None]):
            if name.last > done and name.first <= last:
                progress(max(0, name.first - first), last + 1 - first)
                try:
                    check.file(name, following)
                except JournalCorruptError as error:
                    if committed and isinstance(error, MissingFileError) and misses < _LISTINGS:
                        break  # Packing or retention may have come by.
                    check.findings.faults.append(error)
                check.findings.segments += name.last - max(done, name.first - 1)
                done, misses = name.last, 0
        else:
            break
        names, misses = kept_files(disk, read_mark(disk), check.durable), misses + 1
    return check.findings


class _Check:
    def __init__(self, disk: Disk, committed: End | None, durable: End) -> None:
        self._disk, self._committed, self.durable = disk, committed, durable
        self.findings = Findings()
        self._dropped = Dropped()
        self._counted = 0
        """A merged pack can hold events that were checked in a file before."""

    def state_log(self, names: list[FileName]) -> None:
        newest = names[-1]
        try:
            with Segment(self._disk, newest.first) as segment:
                if segment.has_checkpoint:
                    return
        except JournalCorruptError:
            if not set(COPIES) & set(self._disk.list("")):
                return
        logs = [StateLog.read(self._disk, path, 1 << 62) for path in COPIES]
        self._dropped = max(logs, key=lambda log: log.drops).dropped()
        # A crash can leave one copy a drop behind, and a running writer any number.
        lagging = 0 if self._committed else self._dropped.serial - 1
        drops = max(lagging, *(name.edition for name in names))
        for path, log in zip(COPIES, logs):
            if log.through < newest.first - 1 or log.drops < drops:
                self.findings.faults.append(log.corrupt(self._disk, path))

    def file(self, name: FileName, following: FileName | None) -> None:
        faults = len(self.findings.faults)
        with open_file(self._disk, name) as opened:
            after = self._header(following) if following else None
            if isinstance(opened, Pack):
                self._records(opened, pack.HEADER_BYTES, end := opened.size)
                head = opened.last_seq
                if len(self.findings.faults) == faults:
                    opened.run_list()
            else:
                end = after.previous_size if after else self._end(opened, following is None)
                head = self._records(opened, HEADER_BYTES, end)
            if after and after.head != head and len(self.findings.faults) == faults:
                raise opened.corrupt(end, "the next file does not follow this one")

    def _header(self, name: FileName) -> Header | None:
        try:
            with open_file(self._disk, name) as opened:
                return opened.header
        except JournalCorruptError:
            return None

    def _end(self, segment: Segment, is_newest: bool) -> int:
        if self._committed and segment.number == self._committed.segment:
            return self._committed.offset
        if not is_newest:
            return segment.file.size()
        tail = read_tail(segment, JournalState(), self.durable)
        if tail.undecided:
            if not (fenced := read_fence(self._disk)):
                raise corrupt(self._disk, FENCE, 0, "the file is missing or damaged")
            if tail.undecided.id not in fenced:
                return tail.undecided.end
        return tail.end

    def _records(self, opened: Pack | Segment, start: int, end: int) -> int:
        """Returns the last sequence number."""
        self.findings.bytes += end
        head = opened.header.head
        for found in scan(opened.file, opened.salt, start, end):
            if isinstance(found, Damage):
                what = f"{found.end - found.start} bytes are damaged or missing"
                self.findings.faults.append(opened.corrupt(found.start, what))
            elif isinstance(found.body, Run | PeerRun):
                run, head = found.body, found.body.last
                try:
                    self._count(OpenRun(run if isinstance(run, Run) else run.run).entries())
                except BadRunError as error:
                    self.findings.faults.append(opened.corrupt(found.offset, error.fault))
            elif isinstance(found.body, Entry | Gap):
                head = found.body.last
                self._count([found.body] if isinstance(found.body, Entry) else [])
        return head

    def _count(self, entries: list[Entry]) -> None:
        for entry in entries:
            labels_of(entry.batch)
            if entry.seq > self._counted and not self._dropped.hides(entry):
                self.findings.events += entry.batch.count - len(entry.hidden)
                self._counted = entry.last
