"""Reads what is left of one file, however damaged."""

from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field

from ..model.batch import Change, Entry, PeerRun, Run
from ..model.errors import JournalCorruptError
from ..model.files import FileName, Header
from ..model.run import BadRunError, OpenRun
from ..model.state import End, JournalState
from .disk import Disk, File
from .history import pack
from .history.pack import Pack, pack_salt
from .record import RunList, StatePart, recover_salt
from .scan import Damage, scan
from .tail.recovery import read_tail
from .tail.segment import HEADER_BYTES, Segment, has_intact_header


@dataclass(slots=True)
class Remains:
    name: FileName
    header: Header | None = None
    checkpoint: JournalState | None = None
    size: int = 0
    bad: list[tuple[int, int]] = field(default_factory=list)
    """Where each stretch of bad bytes starts and ends."""
    is_whole: bool = False
    is_undecided: bool = False
    runs: list[tuple[int, int, int, int]] = field(default_factory=list)
    """The offsets and the sequence numbers that each good run lies between."""
    runs_end: tuple[int, int] | None = None
    """Of a pack whose header is good: the offset of its list, and its last sequence number."""

    def unbroken(self) -> Iterator[tuple[int, int]]:
        """Of a thinned pack: ranges of sequence numbers in which what is missing was dropped."""
        offset, head = (pack.HEADER_BYTES, self.header.head) if self.header else (0, 0)
        ending = (
            [(self.runs_end[0], 0, self.runs_end[1] + 1, self.runs_end[1])] if self.runs_end else []
        )
        for start, end, seq, last in [*self.runs, *ending] if self.name.edition else ():
            if (first := head + 1 if start == offset else seq) <= last:
                yield first, last + 1
            offset, head = end, last


def salvage(
    disk: Disk, remains: Remains, fenced: set[int], durable: End | None
) -> Iterator[Change]:
    """Yields every good change, and fills in `remains`. Only a tail is given `durable`."""
    with suppress(FileNotFoundError), closing(disk.open(remains.name.path)) as file:
        remains.size, remains.bad = file.size(), []
        salt, start, end = _extent(disk, file, remains, durable)
        if remains.header is None:
            remains.bad.append((0, end if salt is None else start))
        for found in () if salt is None else scan(file, salt, start, end):
            if isinstance(found, Damage):
                remains.bad.append((found.start, found.end))
            elif isinstance(found.body, JournalState):
                remains.checkpoint = found.body
            elif found.group and found.group in fenced:
                remains.bad.append((found.offset, found.offset))  # It was rejected.
            elif isinstance(found.body, Run | PeerRun):
                run = found.body if isinstance(found.body, Run) else found.body.run
                entries: list[Entry] = []
                try:
                    entries = OpenRun(run).entries()
                except BadRunError:
                    remains.bad.append((found.offset, found.end))
                else:
                    remains.runs.append((found.offset, found.end, run.seq, run.last))
                yield from entries
            elif not isinstance(found.body, RunList | StatePart | None):
                yield found.body
        if end != remains.size:
            remains.bad.append((end, max(end, remains.size)))
        remains.is_whole = not remains.bad


def _extent(
    disk: Disk, file: File, remains: Remains, durable: End | None
) -> tuple[int | None, int, int]:
    """The salt of its records, and where they start and end."""
    name, end = remains.name, remains.size
    if name.is_pack:
        with suppress(JournalCorruptError), Pack(disk, name) as opened:
            remains.header, end = opened.header, opened.size
            remains.runs_end = opened.list_offset, opened.last_seq
        return pack_salt(name), pack.HEADER_BYTES, end
    with suppress(JournalCorruptError), Segment(disk, name.first) as segment:
        remains.header = segment.header
        with suppress(JournalCorruptError):
            if durable is not None:
                tail = read_tail(segment, JournalState(), durable)
                end = tail.undecided.end if tail.undecided else tail.end
                remains.is_undecided = tail.undecided is not None
        return segment.salt, HEADER_BYTES, end
    # With an intact header, it is another segment under the wrong name.
    return None if has_intact_header(file) else recover_salt(file, HEADER_BYTES), HEADER_BYTES, end
