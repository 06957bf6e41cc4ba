"""The writer: the only process that changes the journal.

It appends what the broker of the current term sends, and reports when that is synced. It never
decides whether a group commits, and never decides a timeout.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from ...journal.clock import Uptime
from ...journal.disk import LocalDisk
from ...journal.journal import Journal
from ...journal.retention.outlook import Outlook
from ...journal.retention.retention import Trimming
from ...model.audit import Audit, AuditRecord
from ...model.errors import (
    InvalidConfigError,
    JournalCorruptError,
    JournalWriteFailedError,
    TidelogError,
)
from ...model.grants import Roster
from ...model.state import End
from ...transport.messages.client import Done, Failure, Trim
from ...transport.messages.envelope import Body, encode
from ...transport.messages.internal.broker import Cancel
from ...transport.messages.internal.writer import (
    Append,
    Appended,
    Configure,
    Confirm,
    GetOutlook,
    NextPage,
    OpenTerm,
    Packed,
    Prospects,
    Room,
    Settle,
    Swept,
    TermOpened,
    WriteFailed,
)
from ...transport.sockets.spin import Spinner
from ...transport.sockets.targets import ConnectionLostError
from ...transport.sockets.zeromq import is_readable
from ..heartbeat import Heartbeat
from ..process import Launch, join_broker
from ..roster_file import RosterFile
from .briefing import Briefing
from .packing import Packing
from .rostering import Look, Rostering
from .sweeping import Sweeping

_TICK_S = 0.3
_UPKEEP_S = 0.01
"""Groups that follow one another closely wait for upkeep this often, or when room is short."""
_DRAIN_S = 1.0
_NOBODY = Roster()


class Writer:
    def __init__(
        self,
        open_journal: Callable[[End | None], Journal],
        send: Callable[[int, Body], object],
        audit: Audit,
        look: Look = lambda _: _NOBODY,
    ) -> None:
        self._open_journal, self._send, self._audit = open_journal, send, audit
        self._journal: Journal | None = None
        self._term: int | None = None
        self._unconfirmed: int | None = None
        self._briefing, self._rostering = Briefing(send), Rostering(look)
        self._packing, self._sweeping = Packing(audit), Sweeping()
        self._trims: dict[int, Trim | Trimming] = {}
        self._told_roster: Roster | None = _NOBODY
        self._told_room: tuple[int, bool] | None = None
        self._upkeep_problem: str | None = None
        self._upkeep_at_s = 0.0

    def handle(self, id: int, message: Body) -> None:
        match message:
            case Append():
                if message.term == self._term:
                    self._append(message)
            case Confirm():
                if (message.term, message.group) == (self._term, self._unconfirmed):
                    self._confirm(is_group_waiting=False)
            case OpenTerm():
                if self._term is None or message.term > self._term:
                    self._open_term(message)
            case NextPage():
                self._briefing.on_page_taken()
            case Configure():
                self._rostering.inherit(message.roster)
                self._told_roster = None
            case _:
                self._on_chore(id, message)
                self.tick()  # Or a stream of these would put it off for ever.

    def _on_chore(self, id: int, message: Body) -> None:
        match message:
            case GetOutlook():
                self._send(id, self._prospects(message))
            case Cancel():
                self._sweeping.cancel(message.id)
            case Trim():
                self._trims[id] = message
            case Settle():
                self._sweeping.on_settle(id)
            case Swept() | Packed():
                if self._journal and message.term == self._term:
                    self._on_job_done(self._journal, message)
                self._send(id, Done())

    def _on_job_done(self, journal: Journal, outcome: Swept | Packed) -> None:
        if isinstance(outcome, Swept):
            self._sweeping.on_swept(outcome)
        else:
            self._packing.finish(journal, outcome)
            self._briefing.add_losses(journal)
            self._briefing.send()

    def tick(self) -> None:
        if self._term is not None and self._unconfirmed is None:
            self._upkeep()

    def broker_lost(self) -> None:
        self._term, self._told_roster = None, _NOBODY
        self._trims.clear()
        self._briefing, self._sweeping = Briefing(self._send), Sweeping()
        if self._journal:
            self._journal.retention.cancel_trims()

    def close(self) -> None:
        if journal := self._journal:
            self._journal = None
            with suppress(OSError):
                journal.close()

    # Groups

    def _open_term(self, message: OpenTerm) -> None:
        self._term = self._unconfirmed = self._told_room = None
        self._upkeep_at_s = 0.0
        self._packing.forget()
        self._sweeping.forget(self._journal)
        try:
            journal = self._journal = self._journal or self._open_journal(message.committed)
            journal.settle(message.committed)
        except OSError as error:
            self._end_term(message.term, error)
            return
        self._term = message.term
        self._configure(journal)
        self._tell_room(journal, journal.size)
        self._briefing.on_term(message, journal)
        opened = TermOpened(message.term, journal.end, journal.clock_offset_s())
        (self._send if message.committed else self._briefing.add)(0, opened)
        self._briefing.send()

    def _append(self, message: Append) -> None:
        self._confirm(is_group_waiting=True)
        if (journal := self._journal) is None:
            return
        try:
            end = journal.append(message.group, message.changes)
        except OSError as error:
            self._end_term(message.term, error)
        else:
            self._unconfirmed = message.group
            self._tell_room(journal, journal.history.bytes + end.offset)
            self._send(0, Appended(message.term, message.group, end))

    def _confirm(self, is_group_waiting: bool) -> None:
        journal = self._journal
        assert journal
        journal.confirm()
        self._unconfirmed = None
        if not is_group_waiting or journal.clock() >= self._upkeep_at_s or journal.is_at_limit:
            self._upkeep()

    def _end_term(self, term: int, error: Exception) -> None:
        self._term = None
        self._send(0, WriteFailed(term, getattr(error, "strerror", None) or str(error)))

    # Between groups

    def _upkeep(self) -> None:
        journal, term, briefing = self._journal, self._term, self._briefing
        assert journal and term is not None
        jobs: list[Body | None] = []
        self._upkeep_at_s = journal.clock() + _UPKEEP_S
        self._configure(journal)
        try:
            if not journal.retention.is_paused:
                self._sweeping.finish(journal)
                self._begin_trims(journal)
            journal.maintain()
            if not journal.retention.is_paused:
                jobs.append(self._sweeping.next_job(journal, term))
            jobs.append(self._packing.next_job(journal, term))
            self._upkeep_problem = None
        except (OSError, JournalCorruptError) as error:
            self._on_upkeep_failed(journal, term, error)
        self._tell_room(journal, journal.size)
        briefing.add_losses(journal)
        for job in filter(None, jobs):
            briefing.add(0, job)
        for id in self._sweeping.take_settled(journal):
            briefing.add(id, Done())
        for id, trim in list(self._trims.items()):
            if isinstance(trim, Trimming) and trim.is_done:
                del self._trims[id]
                briefing.add(id, Done(trim.outcome()))
        briefing.send()

    def _on_upkeep_failed(self, journal: Journal, term: int, error: Exception) -> None:
        cause = error.strerror if isinstance(error, OSError) else str(error).rstrip(".")
        problem = f"rolling or retention failed: {cause}"
        self._fail_trims(journal, JournalWriteFailedError(f"{problem}."))
        if problem != self._upkeep_problem:
            self._audit(AuditRecord("upkeep_failed", problem))
        self._upkeep_problem = problem
        if not journal.usable:
            self.close()
            self._end_term(term, error)

    def _configure(self, journal: Journal) -> None:
        rostering, retention = self._rostering, journal.retention
        is_asked = self._sweeping.is_asked or Trim in map(type, self._trims.values())
        rostering.update(journal.clock(), is_asked)
        retention.is_paused = not rostering.is_settled
        if rostering.problem and self._trims:  # The edit may have been meant to spare something.
            self._fail_trims(journal, rostering.problem)
        if roster := rostering.roster:
            if roster is not retention.roster:
                retention.configure(roster)
            if roster is not self._told_roster:
                self._told_roster = roster
                self._send(0, Configure(Roster(roster.peers, (), roster.policies)))

    def _begin_trims(self, journal: Journal) -> None:
        for id, trim in self._trims.items():
            if isinstance(trim, Trim):
                self._trims[id] = journal.retention.trim(trim.before_ms)

    def _fail_trims(self, journal: Journal, error: TidelogError) -> None:
        journal.retention.cancel_trims()
        self._briefing.add_losses(journal)
        for id in self._trims:
            self._briefing.add(id, Failure.of(error))
        self._trims = {}

    def _tell_room(self, journal: Journal, size: int) -> None:
        room = journal.retention.excess(size), journal.retention.is_full
        if room != self._told_room:
            self._told_room = room
            self._send(0, Room(*room))

    def _prospects(self, request: GetOutlook) -> Prospects:
        if self._journal is None:
            return Prospects(0, {}, None)
        outlook = Outlook(self._journal)
        forecast = outlook.forecast() if request.with_forecast else None
        return Prospects(outlook.near_for_node(), outlook.near_by_age(), forecast)


def run(launch: Launch, heartbeat: Heartbeat) -> None:
    disk, uptime = LocalDisk(launch.directory.path, heartbeat), Uptime.of_this_machine()
    file = RosterFile(launch.directory)

    def look(is_retry_due: bool) -> Roster | InvalidConfigError:
        with heartbeat:
            return file.look(is_retry_due)

    writer = Writer(
        lambda known: Journal(disk, launch.settings, uptime, heartbeat.audit, known),
        lambda id, body: broker and broker.send(encode(id, body)),
        heartbeat.audit,
        look,
    )
    while broker := join_broker(launch, heartbeat, _TICK_S):
        heartbeat.ready()
        spinner, stop_at = Spinner(partial(is_readable, broker.socket)), float("inf")
        handled: type | None = None
        with suppress(ConnectionLostError):
            while not heartbeat.stopping or time.monotonic() < stop_at:
                heartbeat.turns += 1
                spinner.before_receiving(handled)
                envelope, handled = broker.receive(), None
                spinner.after_receiving()
                if envelope:
                    # A group of many means many publishers, who have more use for the core.
                    if isinstance(envelope.body, Append) and len(envelope.body.changes) == 1:
                        handled = Append
                    writer.handle(envelope.id, envelope.body)
                elif heartbeat.stopping:
                    break
                else:
                    writer.tick()
                if heartbeat.stopping:  # The broker may be draining, so work goes on for a moment.
                    stop_at = min(stop_at, time.monotonic() + _DRAIN_S)
        writer.broker_lost()
        broker.close()
    writer.close()
