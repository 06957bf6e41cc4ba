"""Tells a rejected write its real cause, and remembers that cause for `status`."""

from collections.abc import Iterator

from ...model.errors import (
    JournalWriteFailedError,
    JournalWriteTimeoutError,
    NodeUnavailableError,
    OutcomeUnknownError,
    TidelogError,
)
from ...model.settings import Settings
from ...model.status import Counters
from .outbox import Outbox
from .queue import Stage, Write

_BUSY = "the node to judge a large batch"


class Rejections:
    def __init__(self, settings: Settings, counters: Counters, outbox: Outbox) -> None:
        self._counters, self._outbox = counters, outbox
        self._limit = f"write_timeout ({settings.write_timeout:g}s)"
        self._too_slow = f"the journal could not be written within {self._limit}"
        self.problem: str | None = None
        """What is wrong with the disk, until a group commits again."""

    @property
    def is_too_slow(self) -> bool:
        return self.problem == self._too_slow

    def note_failure(self, reason: str) -> None:
        problem = f"the journal cannot be written: {reason}"
        if problem != self.problem:
            self._outbox.audit(JournalWriteFailedError.code, problem)
        self.problem = problem

    def of(
        self, writes: list[Write], failure: str | None, is_busy: bool
    ) -> Iterator[tuple[Write, TidelogError]]:
        """`failure` is the disk's, if the writes did not simply run out of time."""
        timeouts = 0
        for write in writes:
            if failure:
                self._counters.write_failures += bool(write.callers)
                yield write, _failed(failure)
            elif cause := _held_up_by(write, is_busy):
                yield write, self._held_up(cause)
            else:
                self.problem, timeouts = self._too_slow, timeouts + bool(write.callers)
                message = f"{self._too_slow}, so nothing was stored. Try again."
                yield write, JournalWriteTimeoutError(message)
        if timeouts:
            self._counters.write_timeouts += timeouts
            self._outbox.audit(JournalWriteTimeoutError.code, self._too_slow, writes=timeouts)

    def _held_up(self, cause: str) -> TidelogError:
        if cause not in (Stage.PREPARING.value, _BUSY):  # This passes, so the client tries again.
            return NodeUnavailableError(f"the node is waiting for {cause}. Try again.")
        self._counters.write_timeouts += 1
        message = f"a write waited for {cause} for most of {self._limit}"
        self._outbox.audit(JournalWriteTimeoutError.code, message, writes=1)
        return JournalWriteTimeoutError(f"{message}, so nothing was stored. Send less at a time.")

    def undecided(self) -> OutcomeUnknownError:
        message = "the disk stalled so completely that a late write could not be revoked"
        self.problem = self._too_slow
        self._outbox.audit(OutcomeUnknownError.code, message)
        return OutcomeUnknownError(f"{message}.")


def _failed(reason: str) -> JournalWriteFailedError:
    return JournalWriteFailedError(
        f"the journal cannot be written ({reason}), so nothing was stored. "
        "Free some space or mend the disk, then try again."
    )


def _held_up_by(write: Write, is_busy: bool) -> str | None:
    """None if it was the disk."""
    if write.stage is Stage.PREPARING:
        return write.waiting_for
    if write.stage is Stage.LINED_UP:
        return write.delayed_by or (_BUSY if is_busy else None)
    return None
