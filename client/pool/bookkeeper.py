"""Keeps a pool's position and ledger on the node. A node of release 1 takes only the position."""

import time
from contextlib import suppress

from ...model.errors import TidelogError, TooLargeError, UnsupportedError
from ...model.ledger import Ledger, Letters, Running
from ...model.ranges import RangeSet
from ...transport.messages.client import Done
from ...transport.messages.consumers import Books, Commit, GetBooks, SaveLedger
from ..driver import Driver
from ..protocol import Conversation
from .lease import Lease
from .logs import log
from .pace import Pace
from .schedule import Schedule


class Bookkeeper:
    def __init__(self, driver: Driver, conversation: Conversation, lease: Lease) -> None:
        self._driver, self._conversation, self._lease = driver, conversation, lease
        self.inherited, self.letters = Ledger(), Letters()
        self._serial: int | None = None
        """Of the last ledger that was sent. None if the node keeps none."""
        self._changes, self._is_final, self._is_full = 0, True, False
        self._committed: str | None = None
        with suppress(UnsupportedError):
            self.inherited = self.refresh().ledger
        self._pace = Pace(follows_crash=not self.inherited.is_final)

    def refresh(self) -> Books:
        books = self._driver.run(self._conversation.request(GetBooks(self._lease.consumer), Books))
        books.letters.resolve(self.letters.resolved)
        self.letters, self._serial = books.letters, max(self._serial or 0, books.ledger.serial)
        return books

    def is_due(self, schedule: Schedule) -> bool:
        return schedule.changes != self._changes and self._pace.is_due(time.monotonic())

    def must_save_before(self, calls: int, is_retry: bool) -> bool:
        return self._serial is not None and self._pace.must_save_before(
            calls, is_retry, time.monotonic()
        )

    def on_call_ended(self, was_retry: bool) -> None:
        self._pace.on_call_ended(was_retry)

    def save(self, schedule: Schedule, running: list[Running], is_final: bool = False) -> None:
        """Raises `ConflictError` if another pool has had the consumer meanwhile."""
        if is_final and self._is_final and schedule.changes == self._changes:
            return
        began_at = time.monotonic()
        try:
            if not self._save_ledger(schedule, running, is_final):
                self._commit(schedule.position)
        except TidelogError as error:
            self._pace.on_failed(time.monotonic())
            if is_final or not error.retryable:
                raise
        else:
            self._changes = schedule.changes
            self._pace.on_saved(began_at, time.monotonic())

    def _save_ledger(self, schedule: Schedule, running: list[Running], is_final: bool) -> bool:
        if self._serial is None:
            return False
        self._serial, self._is_final = self._serial + 1, is_final
        ledger, lease = schedule.ledger(), self._lease
        ledger.serial, ledger.is_final = self._serial, is_final
        ledger.is_exact = self._pace.is_exact
        self.letters.resolve(schedule.resolved)
        request = SaveLedger(
            lease.consumer, lease.holder, schedule.position, ledger, schedule.resolved, running
        )
        try:
            self._driver.run(self._conversation.request(request, Done))
        except TooLargeError as error:
            if not self._is_full:
                log.warning("only the position is kept, and no tries: %s", error)
            self._is_full = True
            return False
        schedule.resolved = RangeSet()
        return True

    def _commit(self, position: str) -> None:
        if position != self._committed:
            request = Commit(self._lease.consumer, position)
            self._driver.run(self._conversation.request(request, Done))
            self._committed = position
