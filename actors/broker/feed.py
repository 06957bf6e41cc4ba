"""What the peer link has not heard yet of what this node holds.

The link learns that only from here, and this only from commits. So what the link offers and what it
asks for can never run ahead of the disk.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice

from ...model.batch import Change, Entry, Holes, PeerRun
from ...model.dropped import Dropped
from ...model.peer_record import PEERS
from ...model.ranges import Inventory
from ...model.state import JournalState
from ...model.steps import STEP_ITEMS, parts
from ...transport.messages.internal.link import Feed, Past
from .committed import Committed


class News:
    """For one link, from its first request on."""

    def __init__(self, committed: Committed, epoch: int, full: Iterable[str]) -> None:
        self._state = committed.state
        self._pages: deque[Iterator[Feed]] = deque([_everything(committed, epoch)])
        self._held, self._spans = Inventory(), 0
        self._told_names = len(self._state.names)
        self._pages += (
            iter([Feed(0, is_full=dict.fromkeys(part, True))]) for part in parts([*full])
        )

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
                page = Feed(0, holes=change.missing, superseded=change.superseded or None)
                self._pages.append(iter([page]))

    def on_removal(self, pages: list[JournalState]) -> None:
        self._pages.append(Feed(0, removed=page) for page in pages)

    def on_dropped(self, part: Dropped) -> None:
        self._pages.append(iter([Feed(0, dropped=part)]))

    def on_full(self, channel: str, is_full: bool) -> None:
        self._pages.append(iter([Feed(0, is_full={channel: is_full})]))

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
        names = self._state.names  # They are only ever added, and a dict keeps that order.
        new = dict(islice(reversed(names.items()), len(names) - self._told_names))
        self._told_names = len(names)
        return Feed(self._state.head, held, names=new)


def _everything(committed: Committed, epoch: int) -> Iterator[Feed]:
    """What commits while these pages cross follows them as news."""
    state = committed.state
    yield from (Feed(0, page) for page in state.held.pages())
    yield from (Feed(0, holes=page) for page in state.holes.pages())
    yield from (Feed(0, removed=page) for page in committed.retention.removed.pages())
    yield from (Feed(0, superseded=page) for page in state.superseded.pages())
    if (dropped := committed.retention.dropped).serial:
        yield from (Feed(0, dropped=page) for page in dropped.pages())
    for origins in parts(list(state.names)):
        yield Feed(0, names={origin: state.names[origin] for origin in origins})
    peers = dict(state.controls.get(PEERS, {}))
    yield Feed(0, past=Past(peers, committed.head(), epoch))
