"""The journal, as its one writer sees it.

Invariant: a committed group's events are on disk, unchanged, until retention removes their file.

`append` leaves a group synced but undecided. It becomes part of the state, and of any summary or
mark, only through `confirm` or `settle`; until then `settle` can cut it off again.
"""

import errno
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from math import inf
from typing import TypeVar

from ..model.audit import Audit, AuditRecord
from ..model.batch import Change
from ..model.files import FOLDER, FileName, Header, Sealed
from ..model.limits import KIB
from ..model.settings import Settings
from ..model.state import End, JournalState
from . import retention
from .clock import Uptime, resume_clock
from .disk import Disk, publish, stage, write_whole
from .files import corrupt, list_all, segment_file, set_aside
from .history.history import History, read_sealed
from .history.plan import plan
from .mark_and_fence import FENCE, MARK, Mark, read_fence, read_mark, reset_fence
from .record import encode_group
from .state_log import StateLog, part
from .tail.recovery import Group, Tail, kept_files, read_tail
from .tail.segment import HEADER_BYTES, Segment, encode_header

T = TypeVar("T")

_RESERVE = "reserve"
_RESERVE_BYTES = 128 * KIB
_ALLOCATION_BYTES = 256 * KIB
_RETENTION_INTERVAL_S = 0.1
_LEFTOVERS_RETRY_S = 1.0
_MARK_INTERVAL_S = 1.0
_MARK_SYNC_INTERVAL_S = 60.0


def _create(disk: Disk) -> None:
    reset_fence(disk)
    StateLog([part(kind, 0, 0, JournalState()) for kind in ("removed", "state")]).save(disk)
    write_whole(disk, segment_file(1).path, encode_header(Header(1, 0, 0, 0, 0)))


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
        self._segment = segment = Segment(disk, newest.first, "write")
        try:
            self._history = History(disk, read_sealed(disk, sealed, segment.header), segment)
            self._clock = resume_clock(uptime, mark, segment.header.opened_s)
            state = segment.checkpoint()[0] if segment.has_checkpoint else self._history.log.state()
            self._tail = read_tail(segment, state, committed)
            self._drop_torn_tail()
            # A roll that was killed may have left a name that a power cut would still take back.
            disk.sync_folder(FOLDER)
            for path in self._history.mend():
                self._report_rebuilt(path)
            if mark is None:
                mark = self._new_mark(0, self.oldest_segment)
                write_whole(disk, MARK, mark.encode())
                if not is_new:
                    self._report_rebuilt(MARK)
            self._mark, self._mark_synced_s = mark, mark.clock_s
            self._delete_leftovers()
            self._history.remove_staged()
        except BaseException:
            segment.file.close()
            raise
        self._allocated = 0
        self._first_entry_s = segment.header.opened_s
        self._expire_at_s = 0.0
        self._needs_cut = False
        self.usable = True
        """False once a roll has failed half way. Only recovery can tell what is on disk then."""

    @property
    def state(self) -> JournalState:
        return self._tail.state

    @property
    def removed(self) -> JournalState:
        return self._history.removed

    @property
    def files(self) -> Sequence[Sealed]:
        return self._history.files

    @property
    def end(self) -> End:
        return End(self._segment.number, self._tail.end)

    @property
    def oldest_segment(self) -> int:
        return self._history.oldest

    def clock(self) -> float:
        return self._clock()

    # Groups

    def append(self, group: int, changes: Sequence[Change]) -> End:
        """One write and one sync. After an `OSError`, call `settle` before anything else."""
        tail = self._tail
        assert tail.undecided is None and not self._needs_cut
        if not tail.entries:
            self._first_entry_s = self._clock()
        data = encode_group(changes, group, self._segment.salt, tail.end)
        end = tail.end + len(data)
        self._needs_cut = True
        if end > self._allocated and len(data) < _ALLOCATION_BYTES // 8:
            self._allocate(end)
        self._segment.file.write(tail.end, data)
        self._segment.file.sync()
        self._needs_cut = False
        tail.undecided = Group(group, tail.end, end, list(changes))
        return End(self._segment.number, end)

    def _allocate(self, end: int) -> None:
        # A sync that need not record a new file size is quicker.
        self._allocated = end - end % _ALLOCATION_BYTES + _ALLOCATION_BYTES
        with suppress(OSError):
            self._segment.file.allocate(self._tail.end, self._allocated - self._tail.end)

    def confirm(self) -> None:
        """The broker committed the last group."""
        if self._tail.undecided:
            self._tail.accept(self._tail.undecided)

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
                kept = set_aside(self._disk, self._segment.number, end, torn)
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
            if self._mark.end != self.end or (is_due and self._settings.retention_age):
                self._write_mark(self.oldest_segment, is_due)
        if now_s >= self._leftovers_at_s:
            with suppress(OSError):  # It was reported when it first failed.
                self._delete_leftovers()
        if now_s >= self._expire_at_s:
            self._expire(now_s)  # First, because a roll needs space.
        age_s = now_s - self._first_entry_s
        if self._segment.has_checkpoint or (
            not tail.is_empty
            and retention.should_roll(self._settings, tail.end, tail.entries, age_s)
        ):
            self._roll()
            self._expire(now_s)

    def trim(self, before_ms: int) -> list[Sealed]:
        """Removes the oldest files, as long as all in them arrived before `before_ms`."""
        assert self._tail.undecided is None
        removed = self._remove_oldest(retention.count_before(self.files, before_ms))
        if not self.files and not self._tail.is_empty and self._tail.arrival_ms < before_ms:
            self._roll()
            removed += self._remove_oldest(1)
        return removed

    def _expire(self, now_s: float) -> None:
        self._expire_at_s = now_s + _RETENTION_INTERVAL_S
        if self._settings.retention_age or self._settings.retention_size:
            total = self._history.bytes + self._tail.end
            self._remove_oldest(retention.count_expired(self._settings, self.files, total, now_s))

    def _roll(self) -> None:
        tail, old = self._tail, self._segment
        self._cut(tail.end)
        header = Header(old.number + 1, tail.state.head, tail.end, tail.arrival_ms, self._clock())
        path = segment_file(header.number).path
        log = self._with_reserve(lambda: self._history.record(tail.summary, tail.state))
        self._with_reserve(lambda: stage(self._disk, path, encode_header(header)))
        self.usable = False
        publish(self._disk, path)
        self._segment = Segment(self._disk, header.number, "write")
        old.file.close()
        sealed = Sealed(
            old.name, old.header, header.head, tail.end, tail.arrival_ms, header.opened_s
        )
        self._tail, self._allocated = Tail.after(tail.state, HEADER_BYTES), HEADER_BYTES
        self._history.add(sealed, log, tail.state)
        self.usable = True
        self._write_mark(self.oldest_segment)
        self._keep_reserve()

    def _with_reserve(self, write: Callable[[], T]) -> T:
        """Retention can free the newest segment only once it has a successor."""
        try:
            return write()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            self._disk.remove(_RESERVE)
            return write()

    def _remove_oldest(self, count: int) -> list[Sealed]:
        removed: list[Sealed] = []
        while len(removed) < count:
            step, contents = self._with_reserve(
                partial(self._history.removal, count - len(removed))
            )
            removed += self.files[:step]
            self._write_mark(removed[-1].name.last + 1)
            self._history.drop(step, contents)
            self._delete_leftovers()
            self._keep_reserve()
        return removed

    def _delete_leftovers(self) -> None:
        self._leftovers_at_s = self._clock() + _LEFTOVERS_RETRY_S
        if leftovers := self._history.leftovers():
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
        history = self._history
        files = plan(
            self.files, self._settings, self._clock(), unpackable, history.has_summary, most
        )
        if files:
            if self._mark.end.segment != self._segment.number:
                self._write_mark(self.oldest_segment)  # It turns release 1 away.
            history.expect_staged(files)
        return list(files), bool(files) and not history.has_summary(files[0])

    def swap(self, files: Sequence[Sealed], summary: JournalState | None) -> None:
        try:
            self._history.swap(files, summary)
        except OSError:
            self._leftovers_at_s = self._clock()
            raise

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
