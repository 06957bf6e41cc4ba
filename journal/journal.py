"""The journal, as its one writer sees it.

Invariant: a committed group's events are on disk, unchanged, until they are dropped or retention
removes their file.

`append` leaves a group synced but undecided. It becomes part of the state, and of any summary or
mark, only through `confirm` or `settle`; until then `settle` can cut it off again.
"""

import errno
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import partial
from math import inf
from typing import TypeVar

from msgspec.structs import replace

from ..model.audit import Audit, AuditRecord
from ..model.batch import Change, Stored
from ..model.dropped import Dropped
from ..model.files import FOLDER, FileName, Header, Sealed
from ..model.limits import KIB, MIB
from ..model.settings import Settings
from ..model.state import End, JournalState
from ..model.steps import finish
from .clock import Uptime, resume_clock
from .disk import Disk, publish, stage, staged, write_whole
from .files import corrupt, list_all, segment_file, set_tear_aside
from .history.history import History, read_sealed
from .history.packing import Thinning, pack_name, stage_pack
from .history.plan import is_worth_thinning, plan
from .history.wear import Wear
from .mark_and_fence import FENCE, MARK, Mark, read_fence, read_mark, reset_fence
from .record import encode_group
from .retention import limits
from .retention.retention import Retention
from .state_log import StateLog, part
from .tail.recovery import Group, Tail, kept_files, read_tail
from .tail.segment import HEADER_BYTES, Segment, encode_header

T = TypeVar("T")

_RESERVE = "reserve"
_RESERVE_BYTES = 128 * KIB
_HEADROOM_SHARE, _MOST_HEADROOM_BYTES = 1 / 16, 8 * MIB
"""Of the journal's size. Where a policy waits, events leave so much of the disk free."""
_ALLOCATION_BYTES = 256 * KIB
_WORTH_SEALING_BYTES = MIB
_FILES_WEIGHED_AT_ONCE = 4
_LEFTOVERS_RETRY_S = 1.0
_MARK_INTERVAL_S = 1.0
_MARK_SYNC_INTERVAL_S = 60.0


def _create(disk: Disk) -> None:
    reset_fence(disk)
    StateLog([part(kind, 0, 0, JournalState()) for kind in ("removed", "state")]).save(disk)
    write_whole(disk, segment_file(1).path, encode_header(Header(1, 0, 0, 0, 0)))


def _is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


class Journal:
    def __init__(
        self, disk: Disk, settings: Settings, uptime: Uptime, audit: Audit, known: End | None = None
    ) -> None:
        """Creates or recovers the journal. `known` is how far a running broker has committed.

        Call `settle` before anything else.
        """
        self._disk, self._settings, self._uptime, self._audit = disk, settings, uptime, audit
        self._leftovers_at_s = inf
        """When to try again to delete files that no longer count."""
        mark = read_mark(disk)
        if is_new := known is None and MARK not in disk.list("") and not list_all(disk):
            _create(disk)
        if mark and mark.repairing:
            raise corrupt(disk, MARK, 0, "a repair was interrupted")
        committed = max(mark.end if mark else End(0, 0), known or End(0, 0))
        *sealed, newest = kept_files(disk, mark, committed)
        self._segment: Segment = Segment(disk, newest.first, "write")
        segment = self._segment
        try:
            self.history: History = History(
                disk, read_sealed(disk, sealed, segment.header), segment
            )
            self._clock = resume_clock(uptime, mark, segment.header.opened_s)
            state = segment.checkpoint()[0] if segment.has_checkpoint else self.history.log.state()
            self._tail = read_tail(segment, state, committed)
            self._drop_torn_tail()
            # A writer that was killed may have left a name that a power cut would still take back,
            # along with all that is written under it from now on.
            for folder in ("", FOLDER):
                disk.sync_folder(folder)
            for path in self.history.mend():
                self._report_rebuilt(path)
            if mark is None:
                mark = self._new_mark(0, self.oldest_segment)
                write_whole(disk, MARK, mark.encode())
                if not is_new:
                    self._report_rebuilt(MARK)
            self._mark, self._mark_synced_s = mark, mark.clock_s
            self._delete_leftovers()
            self.history.remove_staged()
        except BaseException:
            segment.file.close()
            raise
        self._allocated, self._lacks_headroom = 0, False
        self._first_entry_s, self._last_entry_s = segment.header.opened_s, self._clock()
        self._weighed_tail_for, self.has_more_to_weigh = 0, False
        self._needs_cut = False
        self.usable = True
        """False once a roll has failed half way. Only recovery can tell what is on disk then."""
        self.retention: Retention = Retention(self, settings, audit)

    @property
    def state(self) -> JournalState:
        return self._tail.state

    @property
    def removed(self) -> JournalState:
        return self.history.removed

    @property
    def files(self) -> Sequence[Sealed]:
        return self.history.files

    @property
    def end(self) -> End:
        return End(self._segment.number, self._tail.end)

    @property
    def oldest_segment(self) -> int:
        return self.history.oldest

    @property
    def size(self) -> int:
        return self.history.bytes + self._tail.end

    @property
    def is_at_limit(self) -> bool:
        """Whether the tail or the whole is so large that `maintain` must come before a group."""
        tail, cap = self._tail, self._settings.retention_size
        is_over = cap is not None and self.size > cap
        return is_over or limits.should_roll(self._settings, tail.end, tail.entries, age_s=0.0)

    @property
    def tail(self) -> Tail:
        return self._tail

    @property
    def tail_times_s(self) -> tuple[float, float]:
        """About when its first and its last entry came."""
        return self._first_entry_s, max(self._first_entry_s, self._last_entry_s)

    @property
    def settings(self) -> Settings:
        return self._settings

    def clock(self) -> float:
        return self._clock()

    def clock_offset_s(self) -> float:
        """What the journal's clock is ahead of the machine's uptime."""
        return self._clock() - self._uptime.seconds()

    def free_bytes(self) -> int:
        return self._disk.free_bytes()

    # Groups

    def append(self, group: int, changes: Sequence[Change]) -> End:
        """One write and one sync. After an `OSError`, call `settle` before anything else."""
        tail = self._tail
        assert tail.undecided is None and not self._needs_cut
        self._last_entry_s = self._clock()
        if not tail.entries:
            self._first_entry_s = self._last_entry_s
        data = encode_group(changes, group, self._segment.salt, tail.end)
        end = tail.end + len(data)
        if end > self._allocated or self._lacks_headroom:
            self._before_packing(lambda: self._leave_headroom(changes, end))
        self._needs_cut = True
        if end > self._allocated and len(data) < _ALLOCATION_BYTES // 8:
            self._allocate(end)
        self._before_packing(lambda: self._segment.file.write(tail.end, data))
        self._segment.file.sync()
        self._needs_cut = False
        tail.undecided = Group(group, tail.end, end, list(changes))
        return End(self._segment.number, end)

    def _leave_headroom(self, changes: Sequence[Change], end: int) -> None:
        """What is spared can go only once the journal says that it was taken."""
        headroom = min(self.size * _HEADROOM_SHARE, _MOST_HEADROOM_BYTES)
        self._lacks_headroom = self.retention.sweeper.rules.any_waits and (
            self.free_bytes() + self._allocated - end < headroom + _ALLOCATION_BYTES
        )
        if self._lacks_headroom and any(isinstance(own, Stored) for own in changes):
            raise OSError(errno.ENOSPC, "No space left on device, but to record what is taken")

    def _allocate(self, end: int) -> None:
        # A sync that need not record a new file size is quicker.
        self._allocated = end - end % _ALLOCATION_BYTES + _ALLOCATION_BYTES
        with suppress(OSError):
            self._segment.file.allocate(self._tail.end, self._allocated - self._tail.end)

    def confirm(self) -> None:
        """The broker committed the last group."""
        if group := self._tail.undecided:
            self._tail.accept(group)
            self.retention.on_commit(group.changes)

    def settle(self, known: End | None = None) -> None:
        """Keeps or revokes the undecided group, and clears away a write that failed.

        A broker that has been running says what it committed. Without one, the fence decides.
        """
        group, fenced = self._tail.undecided, read_fence(self._disk)
        if group and known is not None:
            if End(self._segment.number, group.end) <= known:
                self.confirm()
            else:
                self._revoke(group)
        elif group and not fenced:
            what = "the file is missing or damaged, so the last write may have been rejected"
            raise corrupt(self._disk, FENCE, 0, what)
        elif group and group.id in fenced:
            self._revoke(group)
        elif group:
            # After a failed sync the cache can hold bytes that the disk lacks, and mark them clean.
            file = self._segment.file
            file.write(group.start, file.read(group.start, group.end - group.start))
            file.sync()
            self.confirm()
        if self._needs_cut or self._allocated == 0:
            self._cut(self._tail.end)
        if not fenced:
            reset_fence(self._disk)
            self._report_rebuilt(FENCE)
        self._keep_reserve()

    def _revoke(self, group: Group) -> None:
        self._tail.undecided = None
        self._needs_cut = True
        message = f"cut a rejected write of {group.end - group.start} bytes off the journal"
        self._audit(AuditRecord("revoked", message, {"group": f"{group.id:016x}"}))

    def _cut(self, size: int) -> None:
        self._segment.file.truncate(size)
        self._segment.file.sync()
        self._allocated, self._needs_cut = size, False

    def _drop_torn_tail(self) -> None:
        file, name = self._segment.file, self._segment.name.path
        end = self._tail.undecided.end if self._tail.undecided else self._tail.end
        size = file.size()
        torn = file.read(end, size - end).rstrip(b"\0")
        if size == end or (not torn and size % _ALLOCATION_BYTES == 0):
            return
        kept: str | None = None
        if torn:
            with suppress(OSError):
                kept = set_tear_aside(self._disk, self._segment.number, end, torn)
        file.truncate(end)
        self._audit(
            AuditRecord(
                "tail_dropped",
                f"dropped an incomplete write at the end of {name}",
                {"file": name, "offset": end, "bytes": len(torn) or size - end, "kept_in": kept},
            )
        )

    def _report_rebuilt(self, name: str) -> None:
        message = f"{name} was missing or damaged, and was rebuilt"
        self._audit(AuditRecord("file_rebuilt", message, {"file": name}))

    # Rolling and retention

    def maintain(self) -> None:
        """Rolls, applies retention and notes the durable end, when each is due."""
        tail = self._tail
        if tail.undecided or self._needs_cut:
            return
        now_s = self._clock()
        if now_s - self._mark.clock_s >= _MARK_INTERVAL_S:
            # A mark that is lost only lags, and syncing each would double a slow node's syncs.
            is_due = now_s - self._mark_synced_s >= _MARK_SYNC_INTERVAL_S
            if self._mark.end != self.end or (is_due and self._has_age_limit()):
                self._write_mark(self.oldest_segment, is_due)
        if now_s >= self._leftovers_at_s:
            with suppress(OSError):  # It was reported when it first failed.
                self._delete_leftovers()
        self.retention.apply(now_s)  # First, because a roll needs space.
        if self._should_roll(now_s):
            self.roll()
            self.retention.apply(now_s, is_due=True)

    def _has_age_limit(self) -> bool:
        policies = self.retention.roster.policies
        return bool(self._settings.retention_age) or any(policy.age for policy in policies)

    def _should_roll(self, now_s: float) -> bool:
        tail, dropped = self._tail, self.history.dropped
        if tail.is_empty or self._segment.has_checkpoint:
            return self._segment.has_checkpoint
        if dropped.serial != self._weighed_tail_for and tail.end > _WORTH_SEALING_BYTES:
            self._weighed_tail_for, wear = dropped.serial, Wear.of(tail.summary, dropped, 0)
            if wear.dropped > wear.live:
                return True
        return limits.should_roll(
            self._settings, tail.end, tail.entries, now_s - self._first_entry_s
        )

    def roll(self) -> None:
        tail, old = self._tail, self._segment
        self._cut(tail.end)
        header = Header(old.number + 1, tail.state.head, tail.end, tail.arrival_ms, self._clock())
        path = segment_file(header.number).path
        log = self._with_reserve(lambda: self.history.record(tail.summary, tail.state))
        self._with_reserve(lambda: stage(self._disk, path, encode_header(header)))
        self.usable = False
        publish(self._disk, path)
        self._segment = Segment(self._disk, header.number, "write")
        old.file.close()
        sealed = Sealed(
            old.name, old.header, header.head, tail.end, tail.arrival_ms, header.opened_s
        )
        self._tail, self._allocated = Tail.after(tail.state, HEADER_BYTES), HEADER_BYTES
        self.history.add(sealed, log, tail.state)
        self.usable = True
        self._write_mark(self.oldest_segment)
        self._keep_reserve()

    def _before_packing(self, write: Callable[[], T]) -> T:
        """A pack that is being made is never the reason that the disk is full."""
        try:
            return write()
        except OSError as error:
            if not (_is_full(error) and self.history.give_up_staged()):
                raise
            return write()

    def _with_reserve(self, write: Callable[[], T]) -> T:
        """For what has to be written before retention can free any space."""
        try:
            return self._before_packing(write)
        except OSError as error:
            if not _is_full(error):
                raise
            self._disk.remove(_RESERVE)
            return write()

    def drop(self, dropped: Dropped, places: Iterable[int] = ()) -> None:
        assert self._tail.undecided is None
        if self._mark.end != self.end:  # A backup must have every event that its log says is gone.
            self._write_mark(self.oldest_segment, sync=False)
        self._with_reserve(lambda: self.history.drop(dropped, places))
        self._keep_reserve()

    def empty(self, file: Sealed) -> None:
        """Replaces a file of which all is dropped, without reading it."""
        self._turn_release_1_away()
        name = replace(pack_name([file]), edition=1)  # The reader may be staging one without.
        thinning = Thinning(shed=self.history.shed_by([file]), made_s=self._clock())
        self._with_reserve(
            lambda: finish(
                stage_pack(self._disk, name, file.header, file.last_seq, (), 0, thinning)
            )
        )
        self.swap([file], None, staged(name.path))
        self._keep_reserve()

    def remove_oldest(self, count: int) -> list[Sealed]:
        removed: list[Sealed] = []
        while len(removed) < count:
            step, contents = self._with_reserve(partial(self.history.removal, count - len(removed)))
            removed += self.files[:step]
            self._write_mark(removed[-1].name.last + 1)
            self.history.remove(step, contents)
            self._delete_leftovers()
            self._keep_reserve()
        return removed

    def _delete_leftovers(self) -> None:
        self._leftovers_at_s = self._clock() + _LEFTOVERS_RETRY_S
        if leftovers := self.history.leftovers():
            self._write_mark(self.oldest_segment)  # It must be durable before anything goes.
            self._disk.sync_folder(FOLDER)  # So must a pack that stands for them.
            for path in leftovers:
                self._disk.remove(path)
            self._disk.sync_folder(FOLDER)
        self._leftovers_at_s = inf

    def _keep_reserve(self) -> None:
        if _RESERVE not in self._disk.list(""):
            with suppress(OSError):
                write_whole(self._disk, _RESERVE, bytes(_RESERVE_BYTES))

    # Packing

    def plan_packing(
        self, unpackable: Collection[FileName], most: int
    ) -> tuple[list[Sealed], bool]:
        """The files for the next pack, and whether they need a summary made with it."""
        history = self.history
        files = plan(
            self.files, self._settings, self._clock(), unpackable, history.has_summary, most
        )
        if urgent := self.retention.to_thin:
            files = [urgent]
        files = files or self._worth_thinning(unpackable)
        if files:
            self._turn_release_1_away()
            history.expect_staged(files)
        return list(files), bool(files) and not history.has_summary(files[0])

    def _worth_thinning(self, unpackable: Collection[FileName]) -> list[Sealed]:
        history, weighed = self.history, 0
        self.has_more_to_weigh = False
        for file in self.files if history.dropped.held else ():
            if file.name.is_pack and file.name not in unpackable:
                weighed += not history.knows_wear(file)
                if weighed > _FILES_WEIGHED_AT_ONCE:
                    self.has_more_to_weigh = True
                    break
                if is_worth_thinning(file, history.wear(file), self._settings, self._clock()):
                    return [file]
        return []

    def _turn_release_1_away(self) -> None:
        if self._mark.end.segment != self._segment.number:
            self._write_mark(self.oldest_segment)

    def swap(
        self, files: Sequence[Sealed], summary: JournalState | None, path: str | None = None
    ) -> None:
        before = self.history.bytes
        try:
            self.history.swap(files, summary, path or staged(pack_name(files).path))
        except OSError:
            self._leftovers_at_s = self._clock()
            raise
        self.retention.on_packed(files, before - self.history.bytes)

    # The mark

    def _new_mark(self, serial: int, oldest_segment: int) -> Mark:
        now = self._clock(), self._uptime.seconds(), self._uptime.boot
        is_format_1 = self._segment.has_checkpoint
        return Mark(serial, oldest_segment, self.end, self.state.head, *now, False, is_format_1)

    def _write_mark(self, oldest_segment: int, sync: bool = True) -> None:
        mark = self._new_mark(self._mark.serial + 1, oldest_segment)
        try:
            file = self._disk.open(MARK, "write")
        except FileNotFoundError:
            write_whole(self._disk, MARK, mark.encode())
        else:
            try:
                file.write(0, mark.encode())
                if sync:
                    file.sync()
                    self._mark_synced_s = mark.clock_s
            finally:
                file.close()
        self._mark = mark

    def close(self) -> None:
        """Gives back unused space, and notes the durable end."""
        try:
            if self.usable:
                self._cut(self._tail.undecided.end if self._tail.undecided else self._tail.end)
                self._write_mark(self.oldest_segment)
        finally:
            self._segment.file.close()
