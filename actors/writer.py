"""The writer: the only process that changes the journal.

It appends what the broker of the current term sends, and reports when that is synced. It never
decides whether a group commits, and never decides a timeout.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, pairwise

from ..journal.clock import Uptime
from ..journal.disk import LocalDisk
from ..journal.journal import Journal
from ..model.audit import Audit, AuditRecord
from ..model.errors import JournalCorruptError, JournalWriteFailedError
from ..model.files import tally
from ..model.state import End, JournalState
from ..transport.messages.client import Done, Failure, Trim
from ..transport.messages.envelope import Body, encode
from ..transport.messages.internal import (
    Append,
    Appended,
    Confirm,
    NextPage,
    OpenTerm,
    Packed,
    RemovedPage,
    StatePage,
    TermOpened,
    WriteFailed,
)
from ..transport.sockets.spin import Spinner
from ..transport.sockets.targets import ConnectionLostError
from ..transport.sockets.zeromq import is_readable
from .heartbeat import Heartbeat
from .packing import Packing
from .process import Launch, join_broker

_TICK_S = 0.3
_DRAIN_S = 1.0


class Writer:
    def __init__(
        self,
        open_journal: Callable[[End | None], Journal],
        send: Callable[[int, Body], object],
        audit: Audit,
    ) -> None:
        self._open_journal, self._send, self._audit = open_journal, send, audit
        self._journal: Journal | None = None
        self._term: int | None = None
        self._unconfirmed: int | None = None
        self._pages: deque[Iterator[tuple[int, Body]]] = deque()
        """What is still to be sent of the state and of removals, and what must not overtake it."""
        self._page_is_out = False
        self._reported = 0, 0
        """The oldest segment and the floor that the broker will know, once it has the pages."""
        self._trims: list[tuple[int, Trim]] = []
        self._packing = Packing(audit)
        self._upkeep_problem: str | None = None

    def handle(self, id: int, message: Body) -> None:
        if isinstance(message, Append):
            if message.term == self._term:
                self._append(message)
        elif isinstance(message, Confirm):
            if (message.term, message.group) == (self._term, self._unconfirmed):
                self._confirm()
        elif isinstance(message, OpenTerm):
            if self._term is None or message.term > self._term:
                self._open_term(message)
        elif isinstance(message, Trim):
            self._trims.append((id, message))
            self.tick()
        elif isinstance(message, Packed):
            if self._journal and message.term == self._term:
                self._packing.finish(self._journal, message)
            self._send(id, Done())
            self.tick()
        elif isinstance(message, NextPage):
            self._page_is_out = False
            self._send_pages()

    def tick(self) -> None:
        if self._term is not None and self._unconfirmed is None:
            self._upkeep()

    def broker_lost(self) -> None:
        self._term = None
        self._trims.clear()
        self._pages.clear()
        self._page_is_out, self._reported = False, (0, 0)

    def close(self) -> None:
        if journal := self._journal:
            self._journal = None
            with suppress(OSError):
                journal.close()

    def _open_term(self, message: OpenTerm) -> None:
        self._term = self._unconfirmed = None
        self._packing.forget()
        try:
            journal = self._journal = self._journal or self._open_journal(message.committed)
            journal.settle(message.committed)
        except OSError as error:
            self._end_term(message.term, error)
            return
        self._term, opened = message.term, TermOpened(message.term, journal.end)
        self._reported = max(self._reported, (message.oldest_segment, message.floor))
        if message.committed:
            self._send(0, opened)
            self._report_removals(journal)
        else:  # The state stands still meanwhile, since no group comes before the term is open.
            self._pages.append((0, StatePage(opened.term, part)) for part in journal.state.pages())
            self._report_removals(journal)
            self._pages.append(iter([(0, opened)]))
        self._send_pages()

    def _report_removals(self, journal: Journal) -> None:
        oldest_segment, floor = self._reported
        if journal.oldest_segment > oldest_segment:
            self._reported = journal.oldest_segment, journal.removed.head
            self._pages.append(_removed_pages(journal.removed.after(floor), journal.oldest_segment))

    def _send_pages(self) -> None:
        while self._pages and not self._page_is_out:
            if (message := next(self._pages[0], None)) is None:
                self._pages.popleft()
            else:
                self._page_is_out = isinstance(message[1], StatePage | RemovedPage)
                self._send(*message)

    def _append(self, message: Append) -> None:
        self._confirm()
        if self._journal is None:
            return
        try:
            end = self._journal.append(message.group, message.changes)
        except OSError as error:
            self._end_term(message.term, error)
        else:
            self._unconfirmed = message.group
            self._send(0, Appended(message.term, message.group, end))

    def _confirm(self) -> None:
        assert self._journal
        self._journal.confirm()
        self._unconfirmed = None
        self._upkeep()

    def _upkeep(self) -> None:
        journal, term = self._journal, self._term
        assert journal and term is not None
        trims, self._trims = self._trims, []
        outcomes: list[Body] = []
        try:
            for _, trim in trims:
                outcomes.append(Done(tally(journal.trim(trim.before_ms))))
            journal.maintain()
            if job := self._packing.next_job(journal, term):
                self._pages.append(iter([(0, job)]))
            self._upkeep_problem = None
        except (OSError, JournalCorruptError) as error:
            cause = error.strerror if isinstance(error, OSError) else str(error).rstrip(".")
            problem = f"rolling or retention failed: {cause}"
            outcomes += [Failure.of(JournalWriteFailedError(f"{problem}."))] * len(trims)
            if problem != self._upkeep_problem:
                self._audit(AuditRecord("upkeep_failed", problem))
            self._upkeep_problem = problem
            if not journal.usable:
                self.close()
                self._end_term(term, error)
        self._report_removals(journal)
        if trims:
            self._pages.append((id, outcome) for (id, _), outcome in zip(trims, outcomes))
        self._send_pages()

    def _end_term(self, term: int, error: Exception) -> None:
        self._term = None
        self._send(0, WriteFailed(term, getattr(error, "strerror", None) or str(error)))


def _removed_pages(removed: JournalState, oldest_segment: int) -> Iterator[tuple[int, Body]]:
    for part, following in pairwise(chain(removed.pages(), [None])):
        assert part
        yield 0, RemovedPage(part, None if following else oldest_segment)


def run(launch: Launch, heartbeat: Heartbeat) -> None:
    disk, uptime = LocalDisk(launch.directory.path, heartbeat), Uptime.of_this_machine()
    writer = Writer(
        lambda known: Journal(disk, launch.settings, uptime, heartbeat.audit, known),
        lambda id, body: broker and broker.send(encode(id, body)),
        heartbeat.audit,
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
