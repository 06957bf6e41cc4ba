"""What the broker knows to be committed. It changes only when the committed end moves."""

from collections.abc import Callable

from ...model.batch import Change, Entry
from ...model.cursor import Cursor
from ...model.errors import JournalCorruptError, NodeUnavailableError
from ...model.id_digests import DIGEST_BYTES
from ...model.settings import Settings
from ...model.state import End, JournalState
from ...transport.messages.client import Failure
from ...transport.messages.envelope import Body
from ...transport.messages.internal import IdDigests, LoadIds, Query, Read, Retained
from .dedup import IdWindow, RecentPublishes
from .outbox import Outbox
from .window import Window


class Committed:
    def __init__(
        self, state: JournalState, end: End, retained: Retained, settings: Settings, outbox: Outbox
    ) -> None:
        self.state = state
        self.end = end
        self.retained = retained
        self.window = Window(state.head, settings.cache_size, settings.cache_age)
        self.recent = RecentPublishes(state.head)
        self.ids = IdWindow(settings.dedup_ids)
        kept = (state.id_digest_bytes - retained.removed.id_digest_bytes) // DIGEST_BYTES
        self._load_ids = LoadIds(min(settings.dedup_ids, kept), state.head)
        self.has_ids = not self._load_ids.count
        """Whether `ids` has been loaded. Until then, no event with a given id can be judged."""
        self.damage: str | None = None
        self._outbox = outbox

    def head(self) -> Cursor:
        return self.state.cursor(self.state.head)

    def apply(self, changes: list[Change], end: End, now: float) -> None:
        self.end = end
        for change in changes:
            self.state.apply(change)
            if isinstance(change, Entry):
                self.window.add(change, now)
                if change.id_digests:
                    self.ids.add(change.id_digests)

    def read(self, query: Query, then: Callable[[Body], None]) -> None:
        """Asks the reader, which reads no further than what is committed now."""

        def answered(reply: Body) -> None:
            if isinstance(reply, Failure) and reply.code == JournalCorruptError.code:
                if reply.message != self.damage:
                    self._outbox.audit(reply.code, reply.message)
                self.damage = reply.message
            then(reply)

        self._outbox.ask("reader", Read(self.retained.oldest_segment, self.end, query), answered)

    def load_ids(self, then: Callable[[], None]) -> None:
        """Calls `then` when the reader has answered. Check `has_ids` for whether it could."""

        def loaded(reply: Body) -> None:
            if isinstance(reply, IdDigests):
                self.ids.add(reply.digests)
                self.has_ids = True
            then()

        self.read(self._load_ids, loaded)


def as_failure(reply: Body) -> Failure:
    """For a reply from the reader that is not the one asked for."""
    if isinstance(reply, Failure):
        return reply
    return Failure.of(NodeUnavailableError("retention is under way. Try again."))
