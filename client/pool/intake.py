"""Fills a pool's schedule: from its channels, and from the dead letters that were asked for."""

import threading
import time

from msgspec.structs import replace

from ...model.consumers import DEAD_PREFIX
from ...model.errors import CursorExpiredError, TidelogError
from ...model.event import IN_REPLY_TO, Event
from ...model.filter import matches_any
from ...model.ranges import RangeSet
from ..driver import Driver
from ..reading import Reading
from .feed import Bell, Feed, pages_of
from .job import Job
from .letters import Asked, DeadChannel
from .logs import log
from .schedule import MOST_WINDOW, Schedule

_PAGE_EVENTS = 200
_REFUSED_S = 60.0


class EventIntake:
    def __init__(
        self, job: Job, driver: Driver, reading: Reading, schedule: Schedule, bell: Bell
    ) -> None:
        self._reading, self._schedule = reading, schedule
        self._own_dead = DEAD_PREFIX + job.consumer
        self._dead_patterns = [own for own in job.filter.patterns if own.startswith(DEAD_PREFIX)]
        self._nudge = threading.Event()
        self._found_nothing_at = float("-inf")
        most = min(max(job.batch, _PAGE_EVENTS), MOST_WINDOW)
        self._feed = Feed(pages_of(driver, reading, most, self._nudge if job.drain else None), bell)

    def fill(self) -> None:
        while self._schedule.events.has_room() and (item := self._feed.take()):
            page, asked_at = item
            is_nothing = not (page.events or page.truncated)
            self._found_nothing_at = asked_at if is_nothing else float("-inf")
            self._schedule.add(replace(page, events=list(filter(self._is_job, page.events))))

    def is_level(self, since: float) -> bool:
        """Whether the node was found to have nothing more, after that time. If not, it is asked."""
        if self._found_nothing_at < since:
            self._nudge.set()
        return self._found_nothing_at >= since

    def close(self) -> None:
        self._reading.close()
        self._nudge.set()
        self._feed.close()

    def _is_job(self, event: Event) -> bool:
        if event.channel.startswith(DEAD_PREFIX):
            # Two pools on a wide pattern would pass a dead event back and forth for ever.
            if event.channel == self._own_dead:
                return False
            if not matches_any(self._dead_patterns, event.channel):
                return False
        return IN_REPLY_TO not in event.extensions


class LetterIntake:
    """Goes through the dead channel once for all that was asked for when it began."""

    def __init__(self, channel: DeadChannel, schedule: Schedule, bell: Bell) -> None:
        self._channel, self._schedule, self._bell = channel, schedule, bell
        self._feed: Feed[tuple[Asked, bool]] | None = None
        self._asked = RangeSet()
        """Of the round that is under way, less what is already in the schedule."""
        self._refused_until = float("-inf")

    @property
    def is_reading(self) -> bool:
        return self._feed is not None

    @property
    def can_begin(self) -> bool:
        return not self._feed and time.monotonic() >= self._refused_until

    def begin(self, asked: RangeSet) -> None:
        self._asked = RangeSet(asked.bounds.copy())
        known = (task.covers for task in self._schedule.letters.tasks.values() if task.covers)
        for start, stop in (*known, *self._schedule.resolved):
            self._asked.discard(start, stop)
        if self._asked.bounds:
            parts = self._channel.read_asked(RangeSet(self._asked.bounds.copy()))
            self._feed = Feed(parts, self._bell)

    def fill(self) -> None:
        try:
            while self._feed and self._schedule.letters.has_room():
                if (item := self._feed.take()) is None:
                    break
                part, is_last = item
                for event, covers in part:
                    self._schedule.add_letter(event, covers)
                    self._asked.discard(*covers)
                if is_last:
                    self._schedule.end_letters(self._asked)
                    self.close()
        except TidelogError as error:
            self.close()
            if not (error.retryable or isinstance(error, CursorExpiredError)):
                log.warning("dead letters cannot be run again: %s", error)
                self._refused_until = time.monotonic() + _REFUSED_S

    def close(self) -> None:
        if self._feed:
            self._feed.close()
            self._feed = None
