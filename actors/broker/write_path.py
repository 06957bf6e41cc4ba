"""From the queue to the committed end.

Invariant: a write is acknowledged only if its group was synced in time, and rejected only if no
restart could bring it back. Where neither is certain, the answer is `outcome_unknown`.

One group is in flight at a time. When it is late or fails, it is fenced, and a new term begins with
the writer, which revokes it. Its members are held until the fence is written or the revocation is
reported, since until then a crash could still keep the group.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

from ...model.batch import Change
from ...model.errors import (
    JournalWriteFailedError,
    JournalWriteTimeoutError,
    OutcomeUnknownError,
    TidelogError,
    WriterQueueFullError,
)
from ...model.settings import Settings
from ...model.status import SYNC_BOUNDS_S, Counters
from ...transport.messages.client import Failure
from ...transport.messages.envelope import Body
from ...transport.messages.internal import (
    Append,
    Appended,
    Confirm,
    Fence,
    Fenced,
    OpenTerm,
    TermOpened,
    WriteFailed,
)
from .committed import Committed
from .draft import Draft
from .outbox import Outbox
from .queue import Write, WriterQueue

FENCE_GRACE_S = 0.25
_CONFIRM_DELAY_S = 0.02
_TERM_RETRY_S = 0.1


@dataclass(frozen=True, slots=True)
class Clocks:
    monotonic: Callable[[], float]
    wall: Callable[[], float]
    """Only ever recorded. No decision depends on it."""


@dataclass(slots=True)
class _Group:
    id: int
    changes: list[Change]
    members: list[tuple[Write, Callable[[], Body]]]
    sent_at: float
    deadline: float
    failure: str | None = None


class WritePath:
    def __init__(
        self,
        settings: Settings,
        epoch: int,
        outbox: Outbox,
        clocks: Clocks,
        on_commit: Callable[[list[Change]], None],
    ) -> None:
        self._settings, self._epoch, self._outbox, self._clocks = settings, epoch, outbox, clocks
        self._on_commit = on_commit
        self.committed: Committed | None = None
        self.queue = WriterQueue(settings.queue_size)
        self.counters = Counters()
        self.problem: str | None = None
        """What is wrong with the disk, until a group commits again."""
        self._term = 0
        self._is_open = False
        self._reopen_at: float | None = None
        self._last_group = epoch
        self._in_flight: _Group | None = None
        self._fencing: _Group | None = None
        self._confirm_at: float | None = None
        self._failure: str | None = None
        """Why the term is closed, if that is a failure and not a wait."""

    @property
    def is_idle(self) -> bool:
        return not (self.queue or self._in_flight or self._fencing or self._confirm_at)

    @property
    def wants_ticks(self) -> bool:
        return not (self.is_idle and self._is_open)

    def submit(self, write: Write) -> None:
        if not self.queue.admit(write):
            self.counters.queue_full += not write.is_backfill
            raise WriterQueueFullError(
                "the writer's queue is full, so nothing was stored. "
                "Try again shortly, or raise queue_size."
            )

    def answer(self, write: Write, reply: Body) -> None:
        if not write.answered:
            self.queue.release(write)
            for caller in write.callers:
                self._outbox.reply(caller, reply)

    def advance(self) -> None:
        """Sends the next group, if the writer is free."""
        while self._is_open and not self._in_flight and self.queue and self._form_group():
            pass

    def _form_group(self) -> bool:
        """Returns whether any write left the queue."""
        committed, now = self.committed, self._clocks.monotonic()
        assert committed
        draft = Draft(committed, self._epoch, self._settings.name, int(self._clocks.wall() * 1000))
        members, late, taken = [], [], False
        deadline = float("inf")
        for write in self.queue.take(committed.has_ids):
            taken = True
            if now > write.join_by:
                late.append(write)
            elif callable(reply := write.join(draft)):
                members.append((write, reply))
                deadline = min(deadline, write.deadline)
            else:
                self.answer(write, reply)
        if members:
            self._last_group = (self._last_group + 1) % 2**64
            self._in_flight = _Group(self._last_group, draft.changes, members, now, deadline)
            self._confirm_at = None
            self._outbox.tell("writer", Append(self._term, self._last_group, draft.changes))
        if late:
            self._reject(late, None)
        return taken

    # Messages from the writer and the fence

    def on_appended(self, message: Appended) -> None:
        group, now = self._in_flight, self._clocks.monotonic()
        if not group or (message.term, message.group) != (self._term, group.id):
            return
        if now > group.deadline:
            self.open_term()
            return
        assert self.committed
        self._in_flight = self.problem = None
        self._confirm_at = now + _CONFIRM_DELAY_S
        self.counters.groups += 1
        self.counters.sync_seconds += now - group.sent_at
        self.counters.syncs_within[bisect_left(SYNC_BOUNDS_S, now - group.sent_at)] += 1
        self.committed.apply(group.changes, message.end, now)
        self._on_commit(group.changes)
        for write, reply in group.members:
            self.answer(write, reply())

    def on_write_failed(self, message: WriteFailed) -> None:
        if message.term != self._term:
            return
        problem = f"the journal cannot be written: {message.reason}"
        if problem != self.problem:
            self._outbox.audit(JournalWriteFailedError.code, problem)
        self.problem = problem
        self._failure = message.reason
        if self._in_flight:
            self._in_flight.failure = message.reason
        if self._is_open:
            self.open_term()
        else:
            self._reopen_at = self._clocks.monotonic() + _TERM_RETRY_S
            self._reject(self.queue.take_late(float("inf")), message.reason)

    def on_fenced(self, message: Fenced) -> None:
        if self._fencing and self._fencing.id == message.group and message.written:
            self._release_fenced()

    def on_term_opened(self, message: TermOpened) -> bool:
        """Returns whether this is the report that was awaited."""
        if message.term != self._term or self._is_open:
            return False
        if self.committed is None:
            assert message.state
            self.committed = Committed(
                message.state, message.end, message.retained, self._settings, self._outbox
            )
        self._is_open, self._failure = True, None
        if self._fencing:
            self._release_fenced()
        return True

    def open_term(self) -> None:
        """Starts afresh with the writer. A group in flight will now never commit."""
        if self._in_flight:
            self._fencing, self._in_flight = self._in_flight, None
            self._outbox.tell("fence", Fence(self._fencing.id))
        self._term += 1
        self._is_open, self._confirm_at, self._reopen_at = False, None, None
        committed = self.committed.end if self.committed else None
        self._outbox.tell("writer", OpenTerm(self._term, committed))

    def _release_fenced(self) -> None:
        group, now = self._fencing, self._clocks.monotonic()
        assert group
        self._fencing = None
        writes = [write for write, _ in group.members if not write.answered]
        if group.failure:
            self._reject(writes, group.failure)
        else:
            self._reject([write for write in writes if now > write.join_by], None)
            self.queue.put_back([write for write in writes if now <= write.join_by])

    # Time

    def tick(self, now: float) -> None:
        if self._in_flight and now > self._in_flight.deadline:
            self.open_term()
        if self._fencing:
            for write, _ in self._fencing.members:
                if now > write.deadline + FENCE_GRACE_S and not write.answered:
                    self._give_up(write)
        if self.queue:
            self._reject(self.queue.take_late(now), self._failure)
        if self._confirm_at and now >= self._confirm_at:
            self._confirm_at = None
            self._outbox.tell("writer", Confirm(self._term, self._last_group))
        if self._reopen_at and now >= self._reopen_at:
            self.open_term()

    def _reject(self, writes: list[Write], failure: str | None) -> None:
        if not writes:
            return
        if failure:
            self.counters.write_failures += len(writes)
            error: TidelogError = JournalWriteFailedError(
                f"the journal cannot be written ({failure}), so nothing was stored. "
                "Free some space or mend the disk, then try again."
            )
        else:
            self.counters.write_timeouts += len(writes)
            error = self.timeout_error(len(writes))
        for write in writes:
            self.answer(write, Failure.of(error))

    def timeout_error(self, writes: int) -> JournalWriteTimeoutError:
        """Audits that some writes have timed out, and returns the error to answer them with."""
        limit = f"write_timeout ({self._settings.write_timeout:g}s)"
        message = f"the journal could not be written within {limit}"
        self._outbox.audit(JournalWriteTimeoutError.code, message, writes=writes)
        return JournalWriteTimeoutError(f"{message}, so nothing was stored. Try again.")

    def _give_up(self, write: Write) -> None:
        message = "the disk stalled so completely that a late write could not be revoked"
        self._outbox.audit(OutcomeUnknownError.code, message)
        self.answer(write, Failure.of(OutcomeUnknownError(f"{message}.")))
