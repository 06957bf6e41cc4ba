"""What the broker knows to be committed. It changes only when the committed end moves."""

from typing import TypeVar

from ...model.arrivals import CLOCK, readings_of
from ...model.batch import Change, Control, Stored, Tally
from ...model.columns import Selector
from ...model.cursor import Cursor
from ...model.dropped import Dropped, Gone, gone
from ...model.errors import JournalCorruptError, NodeUnavailableError
from ...model.settings import Settings
from ...model.state import End, JournalState
from ...transport.messages.client import Failure
from ...transport.messages.envelope import Body
from ...transport.messages.internal.reader import FloorMoved, Query, Read
from ...transport.messages.internal.writer import DroppedPage, RemovedPage
from .channels import ChannelNames
from .outbox import Outbox
from .questions import Questions
from .tasks import Work
from .window import Window

Reply = TypeVar("Reply", bound=Body)


class RetentionUnderWayError(NodeUnavailableError):
    """The reader has seen the floor move, and the broker is about to."""


class Retention:
    """What is gone, as far as the writer has said."""

    def __init__(self) -> None:
        self.oldest_segment = 0
        self.removed = JournalState()
        self.dropped = Dropped()
        self.drops = 0
        """Unlike `dropped.serial`, it counts one whose pages have only begun to come."""
        self.last_expired = 0
        """On any channel, by a drop."""
        self._pages: list[JournalState] = []

    @property
    def floor(self) -> int:
        """The last sequence number removed."""
        return self.removed.head

    def gone(self, channel: str) -> Gone:
        return gone(channel, self.removed, self.dropped)

    def is_removed(self, channel: str, seq: int) -> bool:
        """A channel's page of a removal comes before the one that moves the floor."""
        return seq <= max(self.floor, self.removed.channels.get(channel, Tally()).last)

    def add(self, page: RemovedPage) -> list[JournalState]:
        """After the last page of a removal, returns them all."""
        self.removed.merge(page.part)
        self._pages.append(page.part)
        if page.oldest_segment is None:
            return []
        self.oldest_segment = max(self.oldest_segment, page.oldest_segment)
        pages, self._pages = self._pages, []
        return pages

    def add_dropped(self, page: DroppedPage) -> None:
        self.dropped.merge(page.part)
        self.drops = max(self.drops, page.drops)
        lasts = (own.last for own in page.part.channels.values())
        self.last_expired = max([self.last_expired, *lasts])


class Committed:
    def __init__(
        self,
        state: JournalState,
        end: End,
        retention: Retention,
        settings: Settings,
        outbox: Outbox,
        questions: Questions,
    ) -> None:
        self.state, self.end, self.retention = state, end, retention
        self.channels = ChannelNames(state.channels)
        self.window = Window(state.head, settings.cache_size, settings.cache_age, retention.dropped)
        self.readings = readings_of(state)
        self.selector = Selector()
        self.damage: str | None = None
        self._outbox, self._questions = outbox, questions

    def head(self) -> Cursor:
        return self.state.cursor(self.state.head)

    def apply(self, changes: list[Change], end: End, now: float) -> None:
        self.end = end
        for change in changes:
            if isinstance(change, Stored):
                self.window.add(change, now)
                for channel in change.channels:
                    if channel not in self.state.channels:
                        self.channels.add(channel)
            self.state.apply(change)
            if isinstance(change, Control) and change.table == CLOCK:
                self.readings = readings_of(self.state)

    def read(self, query: Query, kind: type[Reply], asker: str) -> Work[Reply]:
        """Asks the reader, which reads no further than what is committed now."""
        question = Read(self.retention.oldest_segment, self.end, query, asker, self.retention.drops)
        reply = yield from self._questions.ask("reader", question, asker)
        if isinstance(reply, kind):
            return reply
        if isinstance(reply, FloorMoved):
            raise RetentionUnderWayError("retention is under way. Try again.")
        assert isinstance(reply, Failure)
        self.note_failure(reply)
        raise reply.error()

    def note_failure(self, failure: Failure) -> None:
        if failure.code == JournalCorruptError.code and failure.message != self.damage:
            self.damage = failure.message
            self._outbox.audit(failure.code, failure.message)
