"""From the queue to the committed end.

Invariant: a write is acknowledged only if its group was synced in time, and rejected only if no
restart could bring it back. Where neither is certain, the answer is `outcome_unknown`.

One group is in flight at a time. When it is late or fails, it is fenced, and a new term begins with
the writer, which revokes it. Its members are held until the fence is written or the revocation is
reported, since until then a crash could still keep the group.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum, auto

from ...model.batch import Change
from ...model.errors import TidelogError, WriterQueueFullError
from ...model.settings import Settings
from ...model.state import End
from ...model.status import SYNC_BOUNDS_S, Counters
from ...transport.messages.client import Failure
from ...transport.messages.envelope import Body
from ...transport.messages.internal.writer import (
    Append,
    Appended,
    Confirm,
    Fence,
    Fenced,
    OpenTerm,
    TermOpened,
    WriteFailed,
)
from .draft import Draft
from .outbox import Outbox
from .queue import Stage, Write, WriterQueue
from .rejections import Rejections
from .tasks import Task, Tasks, Work

FENCE_GRACE_S = 0.25
_CONFIRM_DELAY_S = 0.02
_TERM_RETRY_S = 0.1


class State(IntEnum):
    OPENING = auto()
    """The writer has been asked to open a term."""
    FAILED = auto()
    """It could not, and will be asked again."""
    IDLE = auto()
    FORMING = auto()
    WRITING = auto()


_MOVES = {
    State.OPENING: (State.OPENING, State.FAILED, State.IDLE),
    State.FAILED: (State.OPENING, State.FAILED),
    State.IDLE: (State.OPENING, State.FORMING),
    State.FORMING: (State.IDLE, State.WRITING),
    State.WRITING: (State.OPENING, State.IDLE),
}


@dataclass(frozen=True, slots=True)
class Journal:
    """What the write path needs from the rest of the broker."""

    term_request: Callable[[int], OpenTerm]
    new_draft: Callable[[], Draft]
    commit: Callable[[list[Change], End], None]


@dataclass(slots=True)
class _Group:
    members: list[Write] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    id: int = 0
    sent_at: float = 0.0
    deadline: float = float("inf")
    failure: str | None = None


class WritePath:
    def __init__(
        self, settings: Settings, epoch: int, outbox: Outbox, tasks: Tasks, journal: Journal
    ) -> None:
        self._outbox, self._tasks, self._clock, self._journal = outbox, tasks, tasks.clock, journal
        self.queue = WriterQueue(settings.queue_size)
        self.counters = Counters()
        self.rejections = Rejections(settings, self.counters, outbox)
        self.epoch, self.term = epoch, 0
        self._state = State.OPENING
        self._last_group = epoch
        self._group = _Group()
        """The one that is being formed or written."""
        self._forming: Task | None = None
        self._fencing: _Group | None = None
        self._reopen_at = 0.0
        self._confirm_at: float | None = None
        self._failure: str | None = None
        """Why the term is closed, if that is a failure and not a wait."""

    def _move(self, state: State) -> None:
        assert state in _MOVES[self._state], (self._state, state)
        self._state = state

    @property
    def is_drained(self) -> bool:
        return not (self._confirm_at or self._fencing) and self.queue.is_empty

    @property
    def is_at_rest(self) -> bool:
        return self._state is State.IDLE and self.is_drained

    # Writes

    def submit(self, write: Write) -> None:
        if not self.queue.admit(write):
            self.counters.queue_full += write.proposal.name != "backfill"
            raise WriterQueueFullError(
                "the writer's queue is full, so nothing was stored. "
                "Try again shortly, or raise queue_size."
            )
        asker = f"{'small' if write.is_small else 'large'} writes {write.asker}"
        write.preparing = self._tasks.begin(write.proposal.name, asker, self._prepare(write))

    def _prepare(self, write: Write) -> Work[None]:
        try:
            reply = yield from write.proposal.prepare()
        except TidelogError as error:
            reply = Failure.of(error)
        if write.preparing and self._clock() - write.arrived_at > write.timeout_s / 2:
            write.delayed_by = write.preparing.waited_for or Stage.PREPARING.value
        write.preparing = None
        if reply is None:
            self.queue.line_up(write)
        else:
            self._answer(write, reply)

    def _answer(self, write: Write, reply: Body) -> None:
        if write.stage is not Stage.ANSWERED:
            if write.preparing:
                self._tasks.cancel(write.preparing)
            self.queue.release(write)
            write.proposal.ended()
            for caller in write.callers:
                self._outbox.reply(caller, reply)

    def _reject(self, writes: list[Write], failure: str | None) -> None:
        for write, error in self.rejections.of(writes, failure, self._state is State.FORMING):
            self._answer(write, Failure.of(error))

    # Groups

    def advance(self) -> None:
        """Starts on the next group, if the writer is free."""
        if self._state is State.IDLE and self.queue.has_line:
            self._move(State.FORMING)
            self._group = _Group()
            self._forming = self._tasks.begin("group", "group", self._form(self._group))

    def _form(self, group: _Group) -> Work[None]:
        draft = self._journal.new_draft()
        while self.queue.has_line and not group.members:
            for write in self.queue.take():
                if self._clock() > write.join_by:
                    write.stage = Stage.LINED_UP  # The next tick finds it late.
                    continue
                group.members.append(write)
                if (reply := (yield from write.proposal.join(draft))) is not None:
                    self._answer(group.members.pop(), reply)
                yield None
        if not group.members:
            self._move(State.IDLE)
            return
        self._last_group = group.id = (self._last_group + 1) % 2**64
        group.changes, group.sent_at = draft.changes, self._clock()
        group.deadline = min([write.deadline for write in group.members])
        self._move(State.WRITING)
        self._confirm_at = None
        self._outbox.tell("writer", Append(self.term, group.id, group.changes))

    def _abandon_draft(self) -> None:
        assert self._forming
        self._tasks.cancel(self._forming)
        self.queue.put_back(self._group.members)
        self._reject(self.queue.late(self._clock()), None)
        self._move(State.IDLE)

    def on_appended(self, message: Appended) -> None:
        group, now = self._group, self._clock()
        is_awaited = (message.term, message.group) == (self.term, group.id)
        if self._state is not State.WRITING or not is_awaited:
            return
        if now > group.deadline:
            self.open_term()
            return
        self._move(State.IDLE)
        self._group, self._confirm_at = _Group(), now + _CONFIRM_DELAY_S
        self.rejections.problem = None
        self.counters.groups += 1
        self.counters.sync_seconds += now - group.sent_at
        self.counters.syncs_within[bisect_left(SYNC_BOUNDS_S, now - group.sent_at)] += 1
        self._journal.commit(group.changes, message.end)
        for write in group.members:
            self._answer(write, write.proposal.committed())

    # Terms

    def open_term(self) -> None:
        """Starts afresh with the writer. A group in flight will now never commit."""
        if self._state is State.FORMING:
            self._abandon_draft()
        elif self._state is State.WRITING:
            self._fencing, self._group = self._group, _Group()
            self._outbox.tell("fence", Fence(self._fencing.id))
        self._move(State.OPENING)
        self.term, self._confirm_at = self.term + 1, None
        self._outbox.tell("writer", self._journal.term_request(self.term))

    def on_term_opened(self, message: TermOpened) -> bool:
        """Returns whether this is the report that was awaited."""
        if message.term != self.term or self._state is not State.OPENING:
            return False
        self._move(State.IDLE)
        self._failure = None
        if self._fencing:
            self._release_fenced()
        return True

    def on_write_failed(self, message: WriteFailed) -> None:
        if message.term != self.term:
            return
        self.rejections.note_failure(message.reason)
        self._failure = self._group.failure = message.reason
        if self._state in (State.OPENING, State.FAILED):
            self._move(State.FAILED)
            self._reopen_at = self._clock() + _TERM_RETRY_S
            self._reject(self.queue.late(float("inf")), message.reason)
        else:
            self.open_term()

    def on_fenced(self, message: Fenced) -> None:
        if self._fencing and self._fencing.id == message.group and message.written:
            self._release_fenced()

    def _release_fenced(self) -> None:
        group, now = self._fencing, self._clock()
        assert group
        self._fencing = None
        writes = [write for write in group.members if write.stage is not Stage.ANSWERED]
        if group.failure:
            self._reject(writes, group.failure)
        else:
            self._reject([write for write in writes if now > write.join_by], None)
            self.queue.put_back([write for write in writes if now <= write.join_by])

    # Time

    def tick(self, now: float) -> None:
        if self._state is State.WRITING and now > self._group.deadline:
            self.open_term()
        elif self._state is State.FORMING and any(now > w.join_by for w in self._group.members):
            self._abandon_draft()
        if self._fencing:
            for write in self._fencing.members:
                if now > write.deadline + FENCE_GRACE_S and write.stage is not Stage.ANSWERED:
                    self._answer(write, Failure.of(self.rejections.undecided()))
        self._reject(self.queue.late(now), self._failure)
        if self._confirm_at and now >= self._confirm_at:
            self._confirm_at = None
            self._outbox.tell("writer", Confirm(self.term, self._last_group))
        if self._state is State.FAILED and now >= self._reopen_at:
            self.open_term()
