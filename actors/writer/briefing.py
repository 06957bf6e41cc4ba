"""What the writer tells the broker about the state, and about what is gone.

It sends one page at a time, so that no other message waits behind many. Whatever depends on those
pages stands in line with them.
"""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain, pairwise

from ...journal.journal import Journal
from ...model.dropped import Dropped
from ...model.state import JournalState
from ...transport.messages.envelope import Body
from ...transport.messages.internal.writer import DroppedPage, OpenTerm, RemovedPage, StatePage

_Messages = Iterator[tuple[int, Body]]


class Briefing:
    """For one broker."""

    def __init__(self, send: Callable[[int, Body], object]) -> None:
        self._send = send
        self._line: deque[_Messages] = deque()
        self._page_is_out = False
        self._removed, self._drops = (0, 0), 0
        """The oldest segment, the floor and the drops that it will know, once it has the pages."""

    def on_term(self, request: OpenTerm, journal: Journal) -> None:
        self._removed = max(self._removed, (request.oldest_segment, request.floor))
        self._drops = max(self._drops, request.drops)
        if not request.committed:  # The state stands still, since no group comes before the term.
            self._line.append((0, StatePage(request.term, part)) for part in journal.state.pages())
        self.add_losses(journal)

    def add_losses(self, journal: Journal) -> None:
        history = journal.history
        drops, history.drops = [own for own in history.drops if own.serial > self._drops], []
        if self._drops + len(drops) < history.dropped.serial:
            drops = [history.dropped]
        self._line += (_dropped_pages(own, own.serial) for own in drops)
        self._drops = history.dropped.serial
        oldest_segment, floor = self._removed
        if journal.oldest_segment > oldest_segment:
            self._removed = journal.oldest_segment, journal.removed.head
            self._line.append(_removed_pages(journal.removed.after(floor), journal.oldest_segment))

    def add(self, id: int, body: Body) -> None:
        self._line.append(iter([(id, body)]))

    def on_page_taken(self) -> None:
        self._page_is_out = False
        self.send()

    def send(self) -> None:
        while self._line and not self._page_is_out:
            if (message := next(self._line[0], None)) is None:
                self._line.popleft()
            else:
                self._page_is_out = isinstance(message[1], StatePage | RemovedPage | DroppedPage)
                self._send(*message)


def _dropped_pages(dropped: Dropped, drops: int) -> _Messages:
    for part in dropped.pages():
        part.serial = min(part.serial, drops)
        yield 0, DroppedPage(drops, part)


def _removed_pages(removed: JournalState, oldest_segment: int) -> _Messages:
    for part, following in pairwise(chain(removed.pages(), [None])):
        assert part
        yield 0, RemovedPage(part, None if following else oldest_segment)
