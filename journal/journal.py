"""The journal, as its one writer sees it.

Invariant: a committed group is on disk, unchanged, until retention removes its whole segment.

`append` leaves a group synced but undecided. It becomes part of the state, and of any checkpoint
or mark, only through `confirm` or `settle`; until then `settle` can cut it off again.
"""

import errno
from collections.abc import Sequence
from contextlib import suppress

from ..model.audit import Audit, AuditRecord
from ..model.batch import Change
from ..model.limits import KIB
from ..model.settings import Settings
from ..model.state import End, JournalState
from . import retention
from .clock import Uptime, resume_clock
from .disk import Disk, publish, stage, write_whole
from .mark_and_fence import FENCE, MARK, Mark, read_fence, read_mark, reset_fence
from .record import encode_group
from .tail.recovery import Group, read_headers, read_tail
from .tail.segment import FOLDER, Header, Segment, corrupt, list_segments, segment_name, set_aside

_RESERVE = "reserve"
_RESERVE_BYTES = 128 * KIB
_ALLOCATION_BYTES = 256 * KIB
_RETENTION_INTERVAL_S = 0.1
_MARK_INTERVAL_S = 1.0
_IDLE_MARK_INTERVAL_S = 60.0


class Journal:
    def __init__(
        self, disk: Disk, settings: Settings, uptime: Uptime, audit: Audit, known: End | None = None
    ) -> None:
        """Creates or recovers the journal. `known` is how far a running broker has committed.

        Call `settle` before anything else.
        """
        self._disk, self._settings, self._uptime, self._audit = disk, settings, uptime, audit
        mark = read_mark(disk)
        is_new = known is None and MARK not in disk.list("") and not list_segments(disk)
        if is_new:
            reset_fence(disk)
            write_whole(
                disk, segment_name(1), Header(1, 0, 0, 0, 0).with_checkpoint(JournalState())
            )
        committed = max(mark.end if mark else End(0, 0), known or End(0, 0))
        self._headers = read_headers(disk, mark, committed)
        self.removed = self._checkpoint(self._headers[0])
        """The state before the oldest segment kept, which describes all that retention removed."""
        self._clock = resume_clock(uptime, mark, self._headers[-1].opened_s)
        self._segment = Segment(disk, self._headers[-1].number, "write")
        try:
            self._tail = read_tail(self._segment, committed)
            self._drop_torn_tail()
            # A roll that was killed may have left a name that a power cut would still take back.
            disk.sync_folder(FOLDER)
            if mark is None:
                mark = self._new_mark(0, self._headers[0].number)
                write_whole(disk, MARK, mark.encode())
                if not is_new:
                    self._report_rebuilt(MARK)
            self._mark = mark
            self._delete_expired()
        except BaseException:
            self._segment.file.close()
            raise
        self._allocated = 0
        self._first_write_s = self._headers[-1].opened_s
        self._expire_at_s = 0.0
        self._needs_cut = False
        self.usable = True
        """False once a roll has failed half way. Only recovery can tell what is on disk then."""

    @property
    def state(self) -> JournalState:
        return self._tail.state

    @property
    def end(self) -> End:
        return End(self._segment.number, self._tail.end)

    @property
    def oldest_segment(self) -> int:
        return self._headers[0].number

    # Groups

    def append(self, group: int, changes: Sequence[Change]) -> End:
        """One write and one sync. After an `OSError`, call `settle` before anything else."""
        tail = self._tail
        assert tail.undecided is None and not self._needs_cut
        if tail.end == tail.first_group:
            self._first_write_s = self._clock()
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
        file, name = self._segment.file, segment_name(self._segment.number)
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
        if self._tail.undecided or self._needs_cut:
            return
        now_s = self._clock()
        since_mark_s = now_s - self._mark.clock_s
        if since_mark_s >= _MARK_INTERVAL_S:
            aging = self._settings.retention_age and since_mark_s >= _IDLE_MARK_INTERVAL_S
            if aging or self._mark.end != self.end:
                self._write_mark(self._mark.oldest_segment)
        if now_s >= self._expire_at_s:
            self._expire(now_s)  # First, because a roll needs space.
        if not self._is_empty() and retention.should_roll(
            self._settings, self._tail.end, now_s - self._first_write_s
        ):
            self._roll()
            self._expire(now_s)

    def trim(self, before_ms: int) -> None:
        """Removes the oldest segments, as long as all in them arrived before `before_ms`."""
        assert self._tail.undecided is None
        self._remove_oldest(retention.count_before(self._headers, before_ms))
        if len(self._headers) == 1 and not self._is_empty() and self._tail.arrival_ms < before_ms:
            self._roll()
            self._remove_oldest(1)

    def _is_empty(self) -> bool:
        return self._tail.end == self._tail.first_group

    def _expire(self, now_s: float) -> None:
        self._expire_at_s = now_s + _RETENTION_INTERVAL_S
        if self._settings.retention_age or self._settings.retention_size:
            size = self._tail.end
            self._remove_oldest(retention.count_expired(self._settings, self._headers, size, now_s))

    def _roll(self) -> None:
        tail = self._tail
        self._cut(tail.end)
        number = self._segment.number + 1
        header = Header(number, tail.state.head, tail.end, tail.arrival_ms, self._clock())
        name, start = segment_name(number), header.with_checkpoint(tail.state)
        try:
            stage(self._disk, name, start)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            # Retention can free the newest segment only once it has a successor.
            self._disk.remove(_RESERVE)
            stage(self._disk, name, start)
        self.usable = False
        publish(self._disk, name)
        sealed, self._segment = self._segment, Segment(self._disk, number, "write")
        sealed.file.close()
        self._headers.append(header)
        tail.first_group = tail.end = self._allocated = len(start)
        tail.arrival_ms = 0
        self.usable = True
        self._write_mark(self._mark.oldest_segment)
        self._keep_reserve()

    def _remove_oldest(self, count: int) -> None:
        if not count:
            return
        removed = self._checkpoint(self._headers[count])
        self._write_mark(self._headers[count].number)
        self.removed = removed
        del self._headers[:count]
        self._delete_expired()
        self._keep_reserve()

    def _delete_expired(self) -> None:
        expired = [
            number for number in list_segments(self._disk) if number < self._mark.oldest_segment
        ]
        if not expired:
            return
        self._write_mark(
            self._mark.oldest_segment
        )  # The mark must be durable before anything goes.
        for number in expired:
            self._disk.remove(segment_name(number))
        self._disk.sync_folder(FOLDER)

    def _checkpoint(self, header: Header) -> JournalState:
        with Segment(self._disk, header.number) as segment:
            return segment.checkpoint()[0]

    def _keep_reserve(self) -> None:
        if _RESERVE not in self._disk.list(""):
            with suppress(OSError):
                write_whole(self._disk, _RESERVE, bytes(_RESERVE_BYTES))

    # The mark

    def _new_mark(self, serial: int, oldest_segment: int) -> Mark:
        now = self._clock(), self._uptime.seconds(), self._uptime.boot
        return Mark(serial, oldest_segment, self.end, self.state.head, *now)

    def _write_mark(self, oldest_segment: int) -> None:
        mark = self._new_mark(self._mark.serial + 1, oldest_segment)
        try:
            file = self._disk.open(MARK, "write")
        except FileNotFoundError:
            write_whole(self._disk, MARK, mark.encode())
        else:
            try:
                file.write(0, mark.encode())
                file.sync()
            finally:
                file.close()
        self._mark = mark

    def close(self) -> None:
        """Gives back unused space, and notes the durable end."""
        try:
            if self.usable:
                self._cut(self._tail.undecided.end if self._tail.undecided else self._tail.end)
                self._write_mark(self._mark.oldest_segment)
        finally:
            self._segment.file.close()
