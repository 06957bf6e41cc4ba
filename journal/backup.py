"""Copies the committed part of a journal, checking it on the way. A writer may be running.

The copy is of one moment: a state log, and the files that were there with it. If packing or
retention takes one of those before it is copied, a later moment is chosen, and what was copied
already is kept where it still serves.
"""

from contextlib import closing

from msgspec.structs import replace

from ..model.batch import Gap, Stored
from ..model.files import FOLDER, FileName
from ..model.limits import MIB
from ..model.state import End
from .disk import Disk, write_whole
from .files import MissingFileError, list_all
from .history.history import read_sealed
from .history.pack import Pack, open_file
from .mark_and_fence import MARK, Mark, read_mark, reset_fence
from .state_log import COPIES, StateLog
from .tail.recovery import kept_files
from .tail.segment import HEADER_BYTES, Segment
from .verify import Progress

_LISTINGS = 3


def copy_journal(disk: Disk, target: Disk, committed: End, progress: Progress) -> int:
    """Returns the bytes copied. Until it does, the target refuses to start."""
    mark = read_mark(disk)
    unfinished = Mark(0, 1, End(1, 0), 0, mark.clock_s if mark else 0, 0, bytes(16), True)
    write_whole(target, MARK, unfinished.encode())
    copied: dict[FileName, int] = {}
    before: list[FileName] = []
    tries = 0
    while True:
        logs = [StateLog.read(disk, path, 1 << 62) for path in COPIES]
        mark = read_mark(disk)
        if mark and any(log.drops for log in logs):  # They may name events that came since.
            committed = max(committed, mark.end)
        names = kept_files(disk, mark, committed)
        tries, before = tries + 1 if names == before else 1, names
        try:
            finished = _copy_moment(disk, target, logs, names, committed, copied, progress)
            break
        except MissingFileError:
            if tries >= _LISTINGS:
                raise
    for name in set(list_all(target)) - set(names):
        target.remove(name.path)
    target.sync_folder(FOLDER)
    reset_fence(target)
    write_whole(target, MARK, replace(finished, clock_s=unfinished.clock_s).encode())
    return finished.end.offset + sum(copied[name] for name in names[:-1])


def _copy_moment(
    disk: Disk,
    target: Disk,
    logs: list[StateLog],
    names: list[FileName],
    committed: End,
    copied: dict[FileName, int],
    progress: Progress,
) -> Mark:
    """The logs were read before the folder was listed, so they know of no later pack."""
    with Segment(disk, names[-1].first) as tail:
        if not tail.has_checkpoint:
            log = next((log for log in logs if _accounts_for(disk, log, names)), None)
            if log is None:  # The writer may have rolled or packed between the two.
                raise MissingFileError(str(logs[0].corrupt(disk, COPIES[0])))
            log.save(target)
        for file in read_sealed(disk, names[:-1], tail.header):
            progress(file.name.first - names[0].first, tail.number + 1 - names[0].first)
            if file.name not in copied:
                with open_file(disk, file.name) as opened:
                    _copy(opened, target, file.size)
                copied[file.name] = file.size
        size = committed.offset if tail.number == committed.segment else tail.first_group()
        end, head = End(tail.number, size), _copy(tail, target, size)
        return Mark(0, names[0].first, end, head, 0, 0, bytes(16), False, tail.has_checkpoint)


def _accounts_for(disk: Disk, log: StateLog, names: list[FileName]) -> bool:
    """Whether a node could start on these files with this log, and remove any of them."""
    packs = (name for name in names if name.is_pack)
    if log.through < names[-1].first - 1 or not all(log.covers(n.first, n.last) for n in packs):
        return False
    if any(name.edition > log.drops for name in names):
        return False
    with open_file(disk, names[0]) as oldest:
        has_checkpoint = isinstance(oldest, Segment) and oldest.has_checkpoint
    return has_checkpoint or log.covers(log.removed_through + 1, names[0].first - 1)


def _copy(opened: Pack | Segment, target: Disk, size: int) -> int:
    """Of a segment, returns the last sequence number."""
    head = opened.header.head
    if isinstance(opened, Pack):
        runs = opened.run_list()
        for number in range(len(runs.offsets)):
            opened.run(runs, number)
    else:
        for record in opened.records(HEADER_BYTES, size):
            if isinstance(record.body, Stored | Gap):
                head = record.body.last
    with closing(target.open(opened.name.path, "create")) as copy:
        for offset in range(0, size, MIB):
            copy.write(offset, opened.file.read(offset, min(MIB, size - offset)))
        copy.sync()
    return head
