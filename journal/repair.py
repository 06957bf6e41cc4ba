"""Makes a damaged journal whole again, keeping every good record. No writer may be running.

Segments are replayed in order into a fresh state. One that is damaged, or whose checkpoint no
longer agrees with that state, is written anew; damaged bytes are copied aside first. Lost sequence
numbers become a `Gap`, so cursors across it expire, and lost events become holes for peers to fill.

The mark says that a repair is under way until it is done, so no node starts on half of one, and a
repair that was interrupted can simply be run again.
"""

from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field

from msgspec.structs import replace

from ..model.batch import Change, Control, Entry, Gap, Holes
from ..model.errors import JournalCorruptError
from ..model.limits import MAX_NUMBER
from ..model.ranges import Inventory
from ..model.state import End, JournalState
from .disk import Disk, File, write_whole
from .mark_and_fence import MARK, Mark, read_fence, read_mark, reset_fence
from .record import Record, encode_group, recover_salt
from .scan import Damage, scan
from .tail.blocks import remove_indexes
from .tail.recovery import kept_segments, read_tail
from .tail.segment import HEADER_BYTES, Header, Segment, has_intact_header, segment_name, set_aside
from .verify import Progress


@dataclass(slots=True)
class Outcome:
    gaps: list[Gap] = field(default_factory=list)
    set_aside: list[str] = field(default_factory=list)
    kept_undecided: bool = False
    """The fence was lost, so the last write was kept without knowing that it was accepted."""


@dataclass(slots=True)
class _Remains:
    """What is left of one segment."""

    header: Header | None = None
    checkpoint: JournalState | None = None
    changes: list[Change] = field(default_factory=list)
    size: int = 0
    bad_bytes: list[tuple[int, bytes]] = field(default_factory=list)
    is_whole: bool = False
    is_undecided: bool = False


def repair(disk: Disk, progress: Progress) -> Outcome:
    mark = read_mark(disk)
    numbers = kept_segments(disk, mark, mark.end if mark else End(0, 0))
    mark = mark or Mark(0, numbers[0], End(0, 0), 0, 0.0, 0.0, bytes(16))
    # The durable end is an offset in the newest segment, so it is good only until a rewrite.
    durable, mark = mark.end, replace(mark, end=End(numbers[-1], 0), repairing=True)
    write_whole(disk, MARK, mark.encode())
    rebuild = _Rebuild(disk, _count_repairs(disk, numbers, durable) + 1)
    remains = _read(disk, numbers[0], numbers[-1], durable)
    for number in numbers:
        progress(number - numbers[0], len(numbers))
        following = _read(disk, number + 1, numbers[-1], durable) if number < numbers[-1] else None
        rebuild.segment(number, remains, following, mark.head)
        remains = following or remains
    rebuild.outcome.kept_undecided = remains.is_undecided and not read_fence(disk)
    remove_indexes(disk)
    reset_fence(disk)
    end = End(numbers[-1], rebuild.size)
    write_whole(disk, MARK, replace(mark, end=end, head=rebuild.head, repairing=False).encode())
    return rebuild.outcome


def _count_repairs(disk: Disk, numbers: range, durable: End) -> int:
    gaps: list[Gap] = []
    for number in reversed(numbers):
        remains = _read(disk, number, numbers[-1], durable)
        gaps += [change for change in remains.changes if isinstance(change, Gap)]
        if remains.checkpoint:
            gaps += remains.checkpoint.gaps
            break
    return JournalState(gaps=gaps).repairs()


def _read(disk: Disk, number: int, newest: int, durable: End) -> _Remains:
    remains = _Remains()
    with suppress(FileNotFoundError), closing(disk.open(segment_name(number))) as file:
        end = remains.size = file.size()
        with suppress(JournalCorruptError), Segment(disk, number) as segment:
            remains.header = segment.header
            if number == newest:
                tail = read_tail(segment, durable)
                end = tail.undecided.end if tail.undecided else tail.end
                remains.is_undecided = tail.undecided is not None
        salt = remains.header.salt if remains.header else None
        if remains.header is None:
            if not has_intact_header(file):  # Else it is another segment, under the wrong name.
                salt = recover_salt(file, HEADER_BYTES)
            remains.bad_bytes.append((0, file.read(0, end if salt is None else HEADER_BYTES)))
        if salt is not None:
            fenced = read_fence(disk) if number == newest else set()
            _take_records(file, scan(file, salt, HEADER_BYTES, end), fenced, remains)
        if torn := file.read(end, remains.size - end).rstrip(b"\0"):
            remains.bad_bytes.append((end, torn))
        remains.is_whole = not remains.bad_bytes and end == remains.size
    return remains


def _take_records(
    file: File, found: Iterator[Record | Damage], fenced: set[int], remains: _Remains
) -> None:
    for item in found:
        if isinstance(item, Damage):
            remains.bad_bytes.append((item.start, file.read(item.start, item.end - item.start)))
        elif isinstance(item.body, JournalState):
            remains.checkpoint = item.body
        elif item.group and item.group in fenced:
            remains.bad_bytes.append((item.offset, b""))  # It was rejected, so it is not kept.
        elif item.body is not None:
            remains.changes.append(item.body)


class _Rebuild:
    def __init__(self, disk: Disk, serial: int) -> None:
        self._disk, self._serial = disk, serial
        self._state: JournalState | None = None
        self._arrival_ms = 0
        self._opened_s = 0.0
        self.size = 0
        self.outcome = Outcome()

    @property
    def head(self) -> int:
        return self._state.head if self._state else 0

    def segment(
        self, number: int, remains: _Remains, following: _Remains | None, head: int
    ) -> None:
        """`head` is the last sequence number that the mark knows of."""
        old = remains.header
        if self._state is None:
            self._state = (
                remains.checkpoint or _first_state(remains, following, self._serial)
            ).copy()
            if old:
                self.size, self._arrival_ms = old.previous_size, old.previous_arrival_ms
        state = self._state
        self._opened_s = old.opened_s if old else self._opened_s
        header = Header(number, state.head, self.size, self._arrival_ms, self._opened_s)
        start, agrees = header.with_checkpoint(state), remains.checkpoint == state
        changes = list(self._replay(remains.changes))
        changes += self._replay(_losses(state, following, head, self._serial))
        arrivals = (change.arrival_ms for change in changes if isinstance(change, Entry))
        self._arrival_ms, self.size = max(arrivals, default=0), remains.size
        if remains.is_whole and agrees and header == old and changes == remains.changes:
            return
        for offset, data in remains.bad_bytes:
            if data.strip(b"\0"):
                self.outcome.set_aside.append(set_aside(self._disk, number, offset, data))
        whole = bytearray(start)
        for change in changes:
            whole += encode_group([change], 0, header.salt, len(whole))
        write_whole(self._disk, segment_name(number), bytes(whole))
        self.size = len(whole)

    def _replay(self, changes: list[Change]) -> Iterator[Change]:
        """Applies and yields `changes`, with a gap wherever their numbers jump."""
        state = self._state
        assert state
        for change in changes:
            found: list[Change] = [change]
            if isinstance(change, Entry) and change.seq > state.head + 1:
                found.insert(0, Gap(state.head + 1, change.seq - 1, self._serial))
            for one in found:
                state.apply(one)
                if isinstance(one, Gap) and one.repair == self._serial:
                    self.outcome.gaps.append(one)
                yield one


def _first_state(remains: _Remains, following: _Remains | None, serial: int) -> JournalState:
    """Works out the oldest segment's lost checkpoint, which says what retention had removed."""
    head = remains.header.head if remains.header else 0
    if not head:
        return JournalState()
    entries = [change for change in remains.changes if isinstance(change, Entry)]
    known = following.checkpoint if following else None
    if known is None or known.head != head + sum(entry.batch.count for entry in entries):
        # Too much is lost to tell. Numbers are dense, so what precedes a survivor has been held.
        state = JournalState(head, gaps=[Gap(1, head, serial)])
        for entry in reversed(entries):
            channel, origin, start, _ = entry.batch.span
            state.held.discard(channel, origin, 1, MAX_NUMBER)
            if start > 1:
                state.held.add(channel, origin, 1, start)
        return state
    state = known.copy()
    state.head = head
    state.epochs = [pair for pair in known.epochs if pair[0] <= head]
    state.gaps = [gap for gap in known.gaps if gap.last <= head]
    for entry in entries:
        state.held.discard(*entry.batch.span)
        state.id_digest_bytes -= len(entry.id_digests)
        tally = state.channels[entry.batch.channel]
        tally.last, tally.events = head, tally.events - entry.batch.count + len(entry.hidden)
    return state


def _losses(
    state: JournalState, following: _Remains | None, marked_head: int, serial: int
) -> list[Change]:
    """What the next checkpoint, or at the very end the mark, shows to be missing from `state`."""
    known = following.checkpoint if following else None
    if following is None:
        head = marked_head
    else:
        head = following.header.head if following.header else known.head if known else 0
    losses: list[Change] = [Gap(state.head + 1, head, serial)] if head > state.head else []
    missing = Inventory()
    for channel, origin, start, _ in state.held:
        if start > 1:
            missing.add(channel, origin, 1, start)  # Every origin's numbers are dense.
    if known:
        missing.update(known.held)
        missing.update(known.holes)
        for table in known.controls.keys() | state.controls.keys():
            ours, theirs = state.controls.get(table, {}), known.controls.get(table, {})
            changed = sorted(key for key in ours | theirs if ours.get(key) != theirs.get(key))
            losses += [Control(table, key, theirs.get(key)) for key in changed]
    if missing := missing.minus(state.held).minus(state.holes):
        losses.append(Holes(missing))
    return losses
