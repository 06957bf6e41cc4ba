"""What the peer link has not heard yet of what this node holds.

The link learns that only from here, and this only from commits. So what the link offers and what it
asks for can never run ahead of the disk.
"""

from collections import deque
from collections.abc import Iterator

from ...model.batch import Change, Entry, Holes, PeerRun
from ...model.peer_record import PEERS
from ...model.ranges import Inventory
from ...model.state import JournalState
from ...model.steps import STEP_ITEMS
from ...transport.messages.internal import Feed, Past
from .committed import Committed


class News:
    """For one link, from its first request on."""

    def __init__(self, committed: Committed, epoch: int) -> None:
        self._state = committed.state
        self._pages: deque[Iterator[Feed]] = deque([_everything(committed, epoch)])
        self._held, self._spans = Inventory(), 0

    def __bool__(self) -> bool:
        return bool(self._pages or self._held)

    def on_commit(self, changes: list[Change]) -> None:
        for change in changes:
            if isinstance(change, Entry):
                self._held.add(*change.batch.span)
                self._spans += 1
            elif isinstance(change, PeerRun):
                self._held.update(change.held)
                self._spans += sum(1 for _ in change.held)
            elif isinstance(change, Holes):
                self._pages.append(iter([Feed(0, holes=change.missing)]))

    def on_removal(self, pages: list[JournalState]) -> None:
        self._pages.append(Feed(0, removed=page) for page in pages)

    def take(self) -> Feed:
        held, is_long = self._held, self._spans > STEP_ITEMS
        if is_long:
            self._pages.append(Feed(0, page) for page in held.pages())
            self._held, self._spans = Inventory(), 0
        while self._pages:
            if page := next(self._pages[0], None):
                page.more = True
                return page
            self._pages.popleft()
        held, self._held, self._spans = self._held, Inventory(), 0
        return Feed(self._state.head, held)


def _everything(committed: Committed, epoch: int) -> Iterator[Feed]:
    """What commits while these pages cross follows them as news."""
    state = committed.state
    yield from (Feed(0, page) for page in state.held.pages())
    yield from (Feed(0, holes=page) for page in state.holes.pages())
    yield from (Feed(0, removed=page) for page in committed.retention.removed.pages())
    peers = dict(state.controls.get(PEERS, {}))
    yield Feed(0, past=Past(peers, committed.head(), epoch))
