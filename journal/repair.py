"""Makes a damaged journal whole again, keeping every good record. No writer may be running.

First every file is read, and the state is worked out anew from what survives. Lost sequence numbers
become a `Gap`, so cursors across it expire, and lost events become holes for peers to fill. Then
that state is saved, the tail is sealed, and each damaged file is replaced with a pack of what was
good in it. Its bad bytes are copied aside first.

What was dropped stays so, and is neither a gap nor a hole. Thinned packs are all rewritten, since
the new state counts only the events that are still in them.

The mark says that a repair is under way until it is done, so no node starts on half of one, and a
repair that was interrupted can simply be run again.
"""

from contextlib import closing
from dataclasses import dataclass, field

from msgspec.structs import replace

from ..model.batch import Entry, Gap, Tally
from ..model.dropped import Dropped
from ..model.files import FOLDER, FileName, Header
from ..model.peer_record import PEERS, decode_peer_records
from ..model.ranges import Inventory, RangeSet
from ..model.state import End, JournalState
from ..model.steps import finish
from .disk import Disk, publish, write_whole
from .files import segment_file, set_aside
from .history.index import remove_index
from .history.packing import stage_pack
from .mark_and_fence import MARK, Mark, read_fence, read_mark, reset_fence
from .salvage import Remains, salvage
from .state_log import COPIES, StateLog, dropped_part, part
from .tail.recovery import kept_files
from .tail.segment import HEADER_BYTES, encode_header
from .verify import Progress


@dataclass(slots=True)
class Outcome:
    gaps: list[Gap] = field(default_factory=list)
    set_aside: list[str] = field(default_factory=list)
    kept_undecided: bool = False
    """The fence was lost, so the last write was kept without knowing that it was accepted."""
    lost_state: bool = False
    """No copy of the state was whole, so consumers and the catalog may be missing or old."""


@dataclass(slots=True)
class _File:
    remains: Remains
    summary: JournalState = field(default_factory=JournalState)
    seqs: RangeSet = field(default_factory=RangeSet)
    arrival_ms: int = 0
    dropped: JournalState = field(default_factory=JournalState)
    """The part of its summary that is dropped."""
    header: Header = field(init=False)
    """The one that it will have."""


def repair(disk: Disk, progress: Progress) -> Outcome:
    mark = read_mark(disk)
    names = kept_files(disk, mark, mark.end if mark else End(0, 0))
    mark = mark or Mark(0, names[0].first, End(0, 0), 0, 0.0, 0.0, bytes(16))
    if not mark.repairing:  # A second attempt finds a new tail, and must know which the old was.
        mark = replace(mark, end=max(mark.end, End(names[-1].first, 0)), repairing=True)
    write_whole(disk, MARK, mark.encode())
    fenced, outcome = read_fence(disk), Outcome()
    logs = [StateLog.read(disk, path, names[-1].last) for path in COPIES]
    log, dropped = max(logs, key=_reach), max(logs, key=lambda own: own.drops).dropped()
    dropped.serial = max(dropped.serial, *(name.edition for name in names))
    files, known = _read_all(disk, names, log, dropped, fenced, mark.end, progress, outcome)
    outcome.kept_undecided = not fenced and any(file.remains.is_undecided for file in files)
    serial = known.repairs() + 1
    removed = _removed(log, files, known, serial)
    tail = _plan_headers(files, removed.head, max(known.head, mark.head), mark.clock_s)
    _recount(dropped, removed, files)
    state = _state(removed, files, known, dropped, tail.head, serial, outcome)

    summaries = [
        part("summary", file.remains.name.first, file.remains.name.last, file.summary.contents())
        for file in files
    ]
    before = part("removed", 0, names[0].first - 1, removed.contents())
    drops = [dropped_part(dropped)] if dropped.serial else []
    StateLog([before, *drops, *summaries, part("state", 0, names[-1].last, state)]).save(disk)
    write_whole(disk, segment_file(tail.number).path, encode_header(tail))
    for file, following in zip(files, [*(file.header for file in files[1:]), tail]):
        if _needs_rewriting(file, following):
            outcome.set_aside += _rewrite(disk, file, following, fenced)
    remove_index(disk)
    reset_fence(disk)
    end = End(tail.number, HEADER_BYTES)
    write_whole(
        disk,
        MARK,
        replace(mark, end=end, head=tail.head, repairing=False, is_format_1=False).encode(),
    )
    return outcome


def _reach(log: StateLog) -> tuple[int, int]:
    return log.through, len(log.encoded)


def _read_all(
    disk: Disk,
    names: list[FileName],
    log: StateLog,
    dropped: Dropped,
    fenced: set[int],
    durable: End,
    progress: Progress,
    outcome: Outcome,
) -> tuple[list[_File], JournalState]:
    """What survives of each file, and the best that is known of the state at the end."""
    files: list[_File] = []
    has_checkpoint = False
    known, through = log.state() if log.through >= 0 else JournalState(), log.through
    for name in names:
        progress(name.first - names[0].first, names[-1].last + 1 - names[0].first)
        files.append(file := _File(Remains(name)))
        is_tail = name.first >= durable.segment and not name.is_pack
        for change in salvage(disk, file.remains, fenced, durable if is_tail else None):
            file.summary.note(change)
            if isinstance(change, Entry):
                file.seqs.add(change.seq, change.last + 1)
                file.arrival_ms = max(file.arrival_ms, change.arrival_ms)
                if dropped.hides(change):
                    file.dropped.apply(change)
        for start, stop in file.remains.unbroken():
            file.seqs.add(start, stop)
        if (checkpoint := file.remains.checkpoint) and name.first - 1 > log.through:
            known, through, outcome.lost_state = checkpoint.copy(), name.first - 1, False
        if has_checkpoint:
            file.remains.checkpoint = None  # Only the oldest is needed again, and each is large.
        has_checkpoint |= checkpoint is not None
        # The log may be of a roll that failed, after which the tail went on.
        if name.last > through or is_tail:
            outcome.lost_state |= name.is_pack or through < name.first - 1
            known.absorb(file.summary)
            through = name.last
    return files, known


def _removed(log: StateLog, files: list[_File], known: JournalState, serial: int) -> JournalState:
    """What retention had removed."""
    first = files[0].remains
    if removed := log.removed(first.name.first) or first.checkpoint:
        return removed.contents().copy()
    removed = JournalState(first.header.head if first.header else 0)
    if removed.head:
        if worked_out := _from_a_later_checkpoint(files, removed.head):
            return worked_out
        # Too much is lost to tell. Numbers are dense, so what precedes a survivor has been held.
        known.gaps.append(Gap(1, removed.head, serial))
        survivors = Inventory()
        for file in files:
            survivors.update(file.summary.held)
        for channel, origins in survivors.channels.items():
            for origin_id, ranges in origins.items():
                if ranges.bounds[0] > 1:
                    removed.held.add(channel, origin_id, 1, ranges.bounds[0])
        removed.held.subtract(known.holes)
    return removed


def _from_a_later_checkpoint(files: list[_File], floor: int) -> JournalState | None:
    """What retention had removed, if there is a checkpoint and no event before it is newly lost."""
    at = next((n for n, file in enumerate(files) if file.remains.checkpoint), 0)
    if (later := files[at].remains.checkpoint) is None:
        return None
    if _lost(files[:at], later.gaps, floor, later.head).bounds:
        return None
    removed = later.contents().copy()
    removed.head = floor
    for file in files[:at]:
        removed.held.subtract(file.summary.held)
        removed.id_digest_bytes -= file.summary.id_digest_bytes
        for name, own in file.summary.channels.items():
            if events := removed.channels.pop(name, own).events - own.events:
                removed.channels[name] = Tally(floor, events)
    return removed


def _lost(files: list[_File], gaps: list[Gap], floor: int, head: int) -> RangeSet:
    """The sequence numbers that neither survive nor are in a gap already."""
    lost = RangeSet([floor + 1, head + 1] if head > floor else [])
    for file in files:
        for start, stop in file.seqs:
            lost.discard(start, stop)
    for gap in gaps:
        lost.discard(gap.first, gap.last + 1)
    return lost


def _plan_headers(files: list[_File], floor: int, known_head: int, clock_s: float) -> Header:
    """Makes the files follow one another. Returns the header of a new tail."""
    found = [*(file.remains.header for file in files), None]
    # A time that is lost is taken as late as it can have been, so that nothing expires early.
    times = [max([clock_s, *(header.opened_s for header in found if header)])]
    for header in reversed(found[:-1]):
        times.append(header.opened_s if header else times[-1])
    times.reverse()
    header = found[0] or Header(files[0].remains.name.first, floor, 0, 0, times[0])
    for file, following, opened_s in zip(files, found[1:], times[1:]):
        file.header = header
        ends = [header.head, file.summary.head, following.head if following else 0]
        file.summary.head = max(*ends, known_head if file is files[-1] else 0)
        sizes = file.remains.size, file.arrival_ms
        if following and file.remains.is_whole:
            sizes = following.previous_size, following.previous_arrival_ms
        header = Header(file.remains.name.last + 1, file.summary.head, *sizes, opened_s)
    return header


def _recount(dropped: Dropped, removed: JournalState, files: list[_File]) -> None:
    """Counts as gone only what the new state will count as ever stored."""
    gone = JournalState(channels=dict(removed.channels))
    for file in files:
        gone.absorb(file.dropped)
    for name, own in dropped.channels.items():
        tally = gone.channels.get(name, Tally())
        own.events, own.bytes, own.inherited_bytes = tally.events, tally.bytes, 0


def _state(
    removed: JournalState,
    files: list[_File],
    known: JournalState,
    dropped: Dropped,
    head: int,
    serial: int,
    outcome: Outcome,
) -> JournalState:
    state, lost = removed.copy(), _lost(files, known.gaps, removed.head, head)
    for file in files:
        state.absorb(file.summary.contents())
    state.held.update(dropped.held)
    for name, own in dropped.channels.items():
        tally = state.channels.setdefault(name, Tally())
        tally.last = max(tally.last, min(own.reach, head))
    for name in state.channels.keys() & known.channels.keys():
        state.channels[name].stamp = max(state.channels[name].stamp, known.channels[name].stamp)
    state.names, state.superseded = known.names, known.superseded.minus(state.held)
    outcome.gaps = [Gap(start, stop - 1, serial) for start, stop in lost]
    state.head, state.controls = head, known.controls
    # What a bookmark vouches for may be lost, even where no sequence number is.
    for name, record in decode_peer_records(state.controls.get(PEERS, {})).items():
        if record.bookmark or record.high_bookmark:
            state.controls[PEERS][name] = replace(
                record, bookmark=None, high_bookmark=None
            ).encode()
    state.gaps = sorted({*known.gaps, *outcome.gaps}, key=lambda gap: gap.last)
    state.absorb(JournalState(epochs=sorted(known.epochs)))
    missing = known.holes.copy()
    missing.update(known.held)
    for channel, origin_id, start, _ in state.held:
        if start > 1:
            missing.add(channel, origin_id, 1, start)  # Every origin's numbers are dense.
    state.holes = missing.minus(state.held).minus(state.superseded)
    return state


def _needs_rewriting(file: _File, following: Header) -> bool:
    remains, old = file.remains, file.remains.header
    if not remains.is_whole or old is None or old.head != file.header.head:
        return True
    if remains.name.is_pack:
        return remains.name.edition > 0
    last = file.seqs.bounds[-1] - 1 if file.seqs.bounds else old.head
    return (remains.size, last) != (following.previous_size, following.head)


def _rewrite(disk: Disk, file: _File, following: Header, fenced: set[int]) -> list[str]:
    """Returns where its bad bytes were set aside."""
    old, aside = file.remains.name, []
    if file.remains.bad:
        with closing(disk.open(old.path)) as damaged:
            for start, end in file.remains.bad:
                if (data := damaged.read(start, end - start)).strip(b"\0"):
                    aside.append(set_aside(disk, old.first, start, data))
    changes = salvage(disk, Remains(old), fenced, None)
    entries = (c for c in changes if isinstance(c, Entry) and file.seqs.overlaps(c.seq, c.seq + 1))
    name = replace(old, is_pack=True)
    finish(stage_pack(disk, name, file.header, following.head, entries))
    publish(disk, name.path)
    if name != old:
        disk.remove(old.path)
        disk.sync_folder(FOLDER)
    return aside
