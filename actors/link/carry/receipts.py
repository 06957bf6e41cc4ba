"""Reads a peer's cover as a receipt: what it has taken, when it was seen, and how it is.

On each channel the peer has taken what comes before the first event that it lacks. Writing a parcel
moves nothing to taken, and a doubtful receipt only lowers it.
"""

from msgspec import msgpack
from msgspec.structs import replace

from ....model.peer_record import Route, Taken
from ....transport.messages.carrying import Cover, Shown
from ....transport.messages.internal.reader import FindFirsts, FirstsFound
from ..mesh import Mesh
from ..outbox import Outbox
from ..peer_book import KnownPeer
from .covers import granted
from .errands import Errand, ask_broker


class Receipts:
    def __init__(self, mesh: Mesh, outbox: Outbox, instance: int) -> None:
        self._book, self._holdings = mesh.book, mesh.holdings
        self._outbox, self._instance = outbox, instance

    def read(self, known: KnownPeer, cover: Cover) -> Errand[Shown | None]:
        """Returns what the next parcel may leave out, or None if the receipt is old."""
        holdings, head, send = self._holdings, self._holdings.head, known.peer.send
        lacking = holdings.kept_on(granted(send)).minus(cover.held)
        query = FindFirsts(msgpack.encode(lacking), 0, head)
        firsts = (yield from ask_broker(self._outbox, query, FirstsFound)).seqs if lacking else {}

        # The search takes time, in which a link may come up. So the verdict follows it.
        exchange, verdict = known.record.exchange.read(cover.lineage, cover.echo, self._instance)
        if verdict == "old":
            return None
        last_seen = max(known.record.last_seen or 0, _written_at(cover, self._outbox.wall()))
        known.record = replace(known.record, last_seen=last_seen)
        self._book.set_exchange(known, exchange)
        if not known.sessions:  # Their lanes follow the route, and they know better.
            route = Route(send, cover.receive, known.terms.policies, cover.terms.policies)
            self._book.introduce(known, route, cover.terms, cover.condition)

        taken = known.record.taken
        ends = {name: seq - 1 for name, seq in firsts.items() if taken.route.lane_of(name)}
        events = max(0, holdings.totals[known.grants].held - lacking.on(ends.__contains__).count())
        if verdict == "doubtful":
            lowered = taken.placed(
                {name: seq for name, seq in ends.items() if seq < taken.of(name)}
            )
            self._book.set_taken(known, replace(lowered, events=min(events, taken.events)))
            return Shown(cover.enclosed, is_complete=False)
        if taken.route.our_send == send:
            lanes = dict.fromkeys(known.agreement.priorities, head)
            level = Taken(taken.route, lanes, _off_route(taken), events)
            self._book.set_taken(known, level.placed(ends))
        return Shown(cover.held, is_complete=True)


def _off_route(taken: Taken) -> dict[str, int]:
    """What was taken of a channel that no longer flows stays so."""
    return {name: seq for name, seq in taken.channels.items() if not taken.route.lane_of(name)}


def _written_at(cover: Cover, now: float) -> float:
    """By the peer's clock, unless that puts it in the future, or before the parcel it answers."""
    written_at = cover.lineage[-1].written_at
    return written_at if cover.echo and cover.echo.written_at <= written_at <= now else now
