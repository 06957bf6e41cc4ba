"""A pool's dealings with `dead.NAME`: it sets events aside there, and reads back those asked for.

Invariant: once `set_aside` has returned, the channel holds a letter for the event that is not
resolved. That is why a duplicate is not taken on trust: its original may be resolved, or removed
by retention, or another event with the same id.
"""

from collections.abc import Iterator
from contextlib import suppress

from ...model.consumers import DEAD_PREFIX
from ...model.cursor import OLDEST, Cursor
from ...model.dead_letters import FROM_CHANNEL, following, make_letter, revive
from ...model.errors import CursorExpiredError, ForbiddenError, InvalidCursorError
from ...model.event import Event
from ...model.ledger import Letters
from ...model.payload import Payload
from ...model.ranges import RangeSet
from ..driver import Driver
from ..flows import Flows
from .job import Job
from .logs import log
from .schedule import Task

Asked = list[tuple[Event, tuple[int, int]]]
"""Events to run again, each with the range that its letter covers."""

_LETTERS_AT_ONCE = 200


class DeadChannel:
    def __init__(self, job: Job, driver: Driver, flows: Flows) -> None:
        self._filter, self._driver, self._flows = job.filter, driver, flows
        self.name = DEAD_PREFIX + job.consumer

    def set_aside(self, task: Task, letters: Letters) -> None:
        first = make_letter(task.event, task.error, task.tries, not self._filter.is_one_channel)
        letter = following(first, task.seq) if task.covers else first
        while original := self._publish(letter):
            if not letters.is_resolved(original.seq) and self._holds(original, letter):
                log.warning("event %r failed again, and is already in %s", letter.id, self.name)
                return
            letter = following(first, original.seq)
        log.warning("event %r was set aside in %s", letter.id, self.name)

    def read_asked(self, asked: RangeSet) -> Iterator[tuple[Asked, bool]]:
        """Parts, each with whether it is the last."""
        part: Asked = []
        previous = 0
        for count, letter in enumerate(self._read(OLDEST), 1):
            seq = Cursor.parse(letter.cursor).seq
            for start, _ in asked.near(seq, seq + 1):
                part.append((revive(letter, self._filter), (max(start, previous + 1), seq + 1)))
            previous = seq
            if count % _LETTERS_AT_ONCE == 0:
                yield part, False
                part = []
            if seq + 1 >= asked.bounds[-1]:
                break
        yield part, True

    def _publish(self, letter: Event) -> Cursor | None:
        """The original's cursor, if it is a duplicate."""
        conversation = self._flows.conversation
        payload = Payload.of([letter], conversation.token(), "")
        stored = self._driver.run(conversation.publish(self.name, payload, 1, is_dead=True))
        return stored.duplicates.get(0)

    def _holds(self, cursor: Cursor, letter: Event) -> bool:
        with suppress(ForbiddenError):
            # The first place is no cursor if the letter opened an epoch.
            for after in (str(Cursor(cursor.seq - 1, cursor.epoch)), OLDEST):
                with suppress(InvalidCursorError, CursorExpiredError):
                    found = next((e for e in self._read(after) if e.cursor >= str(cursor)), None)
                    return bool(found and _essence(found) == _essence(letter))
        return False

    def _read(self, after: str) -> Iterator[Event]:
        reading = self._flows.read(self.name, after=after, raw=True)
        self._driver.run(reading.open(history_only=True))
        while self._driver.run(reading.fetch_history()):
            yield from reading.hand_out()


def _essence(letter: Event) -> tuple[object, ...]:
    channel = letter.extensions.get(FROM_CHANNEL)
    return letter.id, letter.source, channel, letter.type, letter.subject, bytes(letter.data)
