"""Finds where in our journal a peer's lack begins, and corrects what it counts as having taken.

A new session's position starts low, which says nothing, so by itself it lowers nothing. But a peer
that asks for what it had taken has been wiped, restored or repaired. And on a channel that it has
declined, it has taken exactly what comes before the first event that it lacks.
"""

from collections.abc import Callable
from functools import partial

from msgspec import msgpack

from ...model.limits import MAX_NUMBER
from ...model.ranges import Inventory
from ...transport.messages.envelope import Body
from ...transport.messages.internal.reader import FindFirsts, FirstsFound
from ...transport.messages.peer import Ask, Declined
from .holdings import Holdings
from .lane import Lane
from .outbox import Outbox
from .peer_book import KnownPeer, PeerBook
from .session import Session


class Lacks:
    def __init__(
        self, outbox: Outbox, holdings: Holdings, book: PeerBook, on_change: Callable[[], None]
    ) -> None:
        self._outbox, self._holdings, self._book = outbox, holdings, book
        self._on_change = on_change
        self._next: dict[KnownPeer, dict[tuple[str, bool], Callable[[], None]]] = {}
        """For each peer that has a search under way, those that follow it."""

    def on_ask(self, session: Session, lane: Lane, ask: Ask) -> None:
        known, head = self._book.peers[session.peer.name], self._holdings.head
        taken = known.record.taken
        if session.is_outdated or taken.highest() <= max(ask.after, lane.taken(head)):
            return
        if wanted := ask.wanted.on(lambda own: lane.sends(own) and taken.of(own) > ask.after):
            until = max(map(taken.of, wanted.channels))
            self._search(known, session, lane, wanted, FindFirsts(b"", ask.after, until), None)

    def on_declined(self, session: Session, lane: Lane, declined: Declined) -> None:
        if session.is_outdated:
            return
        onwards = Inventory.of((*span[:3], MAX_NUMBER) for span in declined.firsts.on(lane.sends))
        wanted = self._holdings.held.on(onwards.channels.__contains__).shared_with(onwards)
        known, head = self._book.peers[session.peer.name], self._holdings.head
        query = FindFirsts(b"", min(lane.taken(head), head), head)
        self._search(known, session, lane, wanted, query, declined.passed)

    def _search(
        self,
        known: KnownPeer,
        session: Session,
        lane: Lane,
        wanted: Inventory,
        query: FindFirsts,
        passed: int | None,
    ) -> None:
        """With `passed`, what comes before a lack counts as taken, up to there."""

        def found(reply: Body) -> None:
            taken, head, seqs = known.record.taken, self._holdings.head, dict[str, int]()
            for channel in wanted.channels:
                # If the search failed, only what this session has shown is certain.
                first = reply.seqs.get(channel, MAX_NUMBER) if isinstance(reply, FirstsFound) else 1
                reported = 0 if session.is_outdated else min(passed or 0, query.until)
                has = max(taken.of(channel), reported)
                shown = 0 if session.is_outdated else min(lane.taken_of(channel, head), head)
                if (seq := max(min(first - 1, has), min(shown, has))) != taken.of(channel):
                    seqs[channel] = seq
            if seqs and self._book.peers.get(known.peer.name) is known:
                self._book.set_taken(known, taken.placed(seqs))
                self._on_change()
            following = self._next.pop(known)
            for search in following.values():
                search()

        if known in self._next:
            self._next[known][lane.priority, passed is None] = partial(
                self._search, known, session, lane, wanted, query, passed
            )
        elif wanted:
            self._next[known], query.wanted = {}, msgpack.encode(wanted)
            self._outbox.ask_broker(query, found)
