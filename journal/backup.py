"""Copies the committed part of a journal, checking it on the way. A writer may be running."""

from contextlib import closing

from msgspec.structs import replace

from ..model.batch import Entry, Gap
from ..model.errors import JournalCorruptError
from ..model.limits import MIB
from ..model.state import End
from .disk import Disk, write_whole
from .mark_and_fence import MARK, Mark, read_mark, reset_fence
from .tail.recovery import kept_segments
from .tail.segment import FOLDER, HEADER_BYTES, Segment, segment_name
from .verify import Progress


def copy_journal(disk: Disk, target: Disk, committed: End, progress: Progress) -> int:
    """Returns the bytes copied. Until it does, the target refuses to start."""
    mark = read_mark(disk)
    oldest = kept_segments(disk, mark, committed).start
    newest = max(committed.segment, oldest)
    unfinished = Mark(0, oldest, End(newest, 0), 0, mark.clock_s if mark else 0, 0, bytes(16), True)
    write_whole(target, MARK, unfinished.encode())
    # Newest first: if retention overtakes the copy, what was copied is still a whole journal.
    with Segment(disk, newest) as segment:
        size = committed.offset if newest == committed.segment else segment.checkpoint()[1]
        end, head = End(newest, size), _copy(segment, target, size)
    total, kept = size, newest
    for number in reversed(range(oldest, newest)):
        progress(newest - number, newest - oldest + 1)
        size = segment.header.previous_size
        try:
            with Segment(disk, number) as segment:
                _copy(segment, target, size)
        except JournalCorruptError:
            if (moved := read_mark(disk)) and number < moved.oldest_segment:
                break
            raise
        total, kept = total + size, number
    target.sync_folder(FOLDER)
    reset_fence(target)
    finished = replace(unfinished, oldest_segment=kept, end=end, head=head, repairing=False)
    write_whole(target, MARK, finished.encode())
    return total


def _copy(segment: Segment, target: Disk, size: int) -> int:
    """Returns the last sequence number."""
    head = segment.header.head
    for record in segment.records(HEADER_BYTES, size):
        if isinstance(record.body, Entry | Gap):
            head = record.body.last
    with closing(target.open(segment_name(segment.number), "create")) as copy:
        for offset in range(0, size, MIB):
            copy.write(offset, segment.file.read(offset, min(MIB, size - offset)))
        copy.sync()
    return head
