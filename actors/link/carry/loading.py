"""Plans a parcel for a peer, and reads its pages.

Each parcel holds all that the peer has not confirmed, so none depends on another's arrival.
"""

from collections.abc import Callable
from functools import partial

from msgspec import msgpack

from ....model.errors import CursorExpiredError, TooLargeError, UnsupportedError
from ....model.paging import decode_inventory
from ....model.peer_record import Taken
from ....model.policies import PRIORITIES
from ....model.ranges import Inventory
from ....transport.messages.carrying import (
    Cover,
    Load,
    PageRead,
    ParcelPlanned,
    PlanParcel,
    ReadPage,
    Shown,
)
from ....transport.messages.internal.reader import FindSpans, ReadBatches, SpansFound
from ....transport.messages.peer import Batches
from ..condition import OwnCondition
from ..mesh import Mesh
from ..outbox import Outbox
from ..pages import compact, count_events
from ..peer_book import KnownPeer
from .covers import decode_cover, granted
from .errands import Errand, ask_broker

_SEARCH_S = 10.0
_PAST_A_RUN = 2000


class Loading:
    def __init__(self, mesh: Mesh, outbox: Outbox, condition: OwnCondition, instance: int) -> None:
        self._book, self._holdings, self._recorder = mesh.book, mesh.holdings, mesh.recorder
        self._outbox, self._condition, self._instance = outbox, condition, instance

    def plan(self, known: KnownPeer, request: PlanParcel) -> Errand[ParcelPlanned]:
        holdings, sends = self._holdings, _sends(known)
        if self._book.has_limits:
            yield partial(holdings.catch_up, settle=True)
        shown = Shown(Inventory(), is_complete=False)
        if request.shown:
            shown = msgpack.decode(request.shown, type=Shown)

        self._book.note(known)
        self._book.set_exchange(
            known, known.record.exchange.wrote(self._instance, self._outbox.wall())
        )
        cover, head = self._cover(known, sends), holdings.head
        enclosed = cover.assumed.minus(shown.held)
        if not shown.is_complete:
            enclosed = yield from self._untaken(enclosed, known.record.taken, head)
        cover.enclosed, cover.assumed = enclosed, cover.assumed.minus(enclosed)
        yield self._recorder.flush

        loads, agreement = list[Load](), known.agreement
        lanes = {channel: agreement.priority(channel) for channel in enclosed.channels}
        for priority in PRIORITIES:
            own = {name: of for name, of in enclosed.channels.items() if lanes[name] == priority}
            if wanted := Inventory(own):
                loads.append(Load(priority, msgpack.encode(wanted), wanted.count(), head))
        replaces = [_is_replaced(own, cover, shown, sends) for own in request.earlier]
        return ParcelPlanned(msgpack.encode(cover), loads, replaces)

    def _cover(self, known: KnownPeer, sends: Callable[[str], bool]) -> Cover:
        """As of this moment, and with all that is kept assumed."""
        holdings, peer, exchange = self._holdings, known.peer, known.record.exchange
        kept = holdings.kept_on(sends)
        superseded = holdings.superseded.on(sends).minus(kept)
        gone = holdings.held.on(sends).minus(kept).minus(superseded)
        gone.update(holdings.holes.on(sends))
        origins = (kept.origins() | gone.origins()) & holdings.names.keys()
        return Cover(
            lineage=exchange.written,
            echo=exchange.echo,
            receive=peer.receive,
            terms=known.terms,
            condition=self._condition.as_seen_by(peer),
            held=holdings.held.on(granted(peer.receive)),
            enclosed=Inventory(),
            assumed=kept,
            gone=gone,
            superseded=superseded,
            names={origin: holdings.names[origin] for origin in origins},
        )

    def _untaken(self, kept: Inventory, taken: Taken, head: int) -> Errand[Inventory]:
        """With no receipt at hand, the journal is searched from what the peer had taken."""
        untaken, by_position = Inventory(), dict[int, list[str]]()
        for channel in kept.channels:
            by_position.setdefault(taken.of(channel), []).append(channel)
        give_up_at = self._outbox.clock() + _SEARCH_S
        for position, channels in by_position.items():
            found = None
            if position and self._outbox.clock() < give_up_at:
                found = yield from self._between(channels, position, head)
            if found is None:  # Sending too much costs only room.
                found = Inventory({name: kept.channels[name] for name in channels})
            untaken.update(found)
        return untaken.shared_with(kept)

    def _between(self, channels: list[str], after: int, until: int) -> Errand[Inventory | None]:
        """None if retention has passed the start, or if there is too much to search."""
        # The quick search names whole runs, so the one that `after` is in needs the exact search.
        exact = FindSpans(channels, after, min(after + _PAST_A_RUN, until), None, _PAST_A_RUN)
        try:
            found = yield from ask_broker(self._outbox, exact, SpansFound)
            if found.position < until:
                quick = FindSpans(channels, found.position, until, None, None)
                found.spans.update((yield from ask_broker(self._outbox, quick, SpansFound)).spans)
        except (CursorExpiredError, TooLargeError):
            return None
        return found.spans

    def read(self, known: KnownPeer, request: ReadPage) -> Errand[PageRead]:
        wanted = msgpack.encode(decode_inventory(request.load.wanted).on(_sends(known)))
        query = ReadBatches(
            wanted, request.after, request.load.until, request.max_bytes, request.takes_runs
        )
        page = compact((yield from ask_broker(self._outbox, query, Batches)))
        return PageRead(msgpack.encode(page), count_events(page), page.position, page.truncated)


def _sends(known: KnownPeer) -> Callable[[str], bool]:
    return granted(*known.grants)


def _is_replaced(earlier: bytes, cover: Cover, shown: Shown, sends: Callable[[str], bool]) -> bool:
    try:
        only_there = decode_cover(earlier).enclosed.on(sends)
    except UnsupportedError:
        return False
    for elsewhere in (cover.enclosed, cover.assumed, cover.superseded, shown.held):
        only_there = only_there.minus(elsewhere)
    return not only_there
