"""Backfill with every peer at once: who is asked for what, and when.

Each side offers what it holds, and the other asks for what it lacks of that. Live traffic and
catch-up are the same exchange. Peers that offer the same events take turns, so an event crosses
to a node about once; peers that offer different ones are asked side by side.
"""

from itertools import chain

from msgspec import msgpack

from ...model.batch import Batch
from ...model.errors import NodeUnavailableError
from ...model.grants import Peer
from ...model.ranges import Inventory
from ...transport.messages.client import Failure
from ...transport.messages.envelope import Body, refuse
from ...transport.messages.internal import Feed, ReadBatches, Store
from ...transport.messages.peer import Ask, Batches, Greet, Notice
from .backfill import ASK_RETRY_S, TURN_S, OpenAsk
from .holdings import Holdings
from .outbox import Outbox
from .peer_book import PeerBook
from .session import Session

_FEED_PAUSE_S = 0.01
_LONELY_FEED_PAUSE_S = 1.0
_RECORD_INTERVAL_S = 5.0
_LONGEST_WAIT_S = 5 * TURN_S
_MAX_ASKS_SERVED = 4
_MAX_HOLES = 200_000


def _is_waiting_on(holder: Session, other: Session) -> bool:
    backfill = other.backfill
    return not (backfill.asks or backfill.is_slow) and backfill.wanted.overlaps(
        holder.backfill.wanted
    )


class Mesh:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self.sessions: dict[int, Session] = {}
        self.holdings = Holdings(outbox, self._on_feed)
        self.book = PeerBook(outbox)
        self.new_holes = Inventory()
        """Holes that are not in the journal yet."""
        self._is_recording = False
        self._record_at = self._holes_at = 0.0
        self._due_since: dict[int, float] = {}

    def open(self, connection: int, peer: Peer, greet: Greet) -> None:
        session = self.sessions[connection] = Session(connection, peer, greet, self._outbox.clock())
        self.book.peers[peer.name].status.problem = None
        self.holdings.catch_up(lambda: session.start(self.holdings, self._outbox.clock()))

    def close(self, connection: int) -> Session | None:
        self._due_since.pop(connection, None)
        if session := self.sessions.pop(connection, None):
            self.book.note(session)
            for id in session.serving:
                self._outbox.cancel(id)
        return session

    def handle(self, session: Session, id: int, body: Body) -> None:
        if isinstance(body, Notice):
            self._on_notice(session, body)
        elif isinstance(body, Ask):
            self._serve(session, id, body)
        elif not isinstance(body, Batches | Failure):
            self._outbox.send(session.connection, id, refuse(body))
        elif (asked := session.backfill.awaited) and asked.id == id:
            self._on_answer(session, asked, body)

    def _on_feed(self, feed: Feed, relayed: bool) -> None:
        now = self._outbox.clock()
        for session in self.sessions.values():
            session.on_feed(feed, relayed, now)
        if feed.removed:
            if feed.peers is not None:
                self.book.load(feed.peers, feed.removed)
            for session in self.sessions.values():
                self.book.note(session)
            self.book.audit_retention(feed.removed)

    def _on_notice(self, session: Session, notice: Notice) -> None:
        holdings, clock = self.holdings, self._outbox.clock
        if notice.gone:
            self._found_holes(notice.gone.on(session.backfill.receives))
        if notice.flush > session.flush_asked:
            number = session.flush_asked = notice.flush
            holdings.catch_up(lambda: session.flushed(number, clock()))
        session.on_notice(notice, holdings.held, clock())

    def _found_holes(self, missing: Inventory) -> None:
        if not (holes := missing.minus(self.holdings.held).minus(self.holdings.holes)):
            return
        # The state holds every hole, so no peer may add them without end.
        if sum(1 for _ in chain(holes, self.new_holes, self.holdings.holes)) > _MAX_HOLES:
            self._outbox.audit_rarely("hole", "there are more holes than can be recorded")
        else:
            self.new_holes.update(holes)

    # Answering

    def _serve(self, session: Session, id: int, ask: Ask) -> None:
        def answered(reply: Body) -> None:
            session.serving.remove(request)
            self._outbox.send(session.connection, id, reply)

        if len(session.serving) >= _MAX_ASKS_SERVED:
            busy = NodeUnavailableError("too many asks at once.")
            self._outbox.send(session.connection, id, Failure.of(busy))
            return
        self.book.peers[session.peer.name].status.backfill_answers += 1
        wanted = msgpack.encode(ask.wanted.on(session.sends))
        query = ReadBatches(wanted, ask.after, ask.until, ask.max_bytes)
        session.serving.add(request := self._outbox.ask_broker(query, answered))

    # Asking

    def _ask_in_turn(self, now: float) -> float:
        due = [s for s in self.sessions.values() if s.is_started and s.backfill.is_due(now)]
        self._due_since = {s.connection: self._due_since.get(s.connection, now) for s in due}
        wake_at = float("inf")
        for session in sorted(due, key=lambda s: (s.backfill.is_slow, s.backfill.asked_at)):
            if session.backfill.asks and any(_is_waiting_on(session, other) for other in due):
                continue  # Asking ahead would keep the turn for ever.
            turn_at = min(
                self._turn_at(session), self._due_since[session.connection] + _LONGEST_WAIT_S
            )
            if turn_at > now:
                wake_at = min(wake_at, turn_at)
                continue
            asked = session.backfill.ask(now)
            self.book.peers[session.peer.name].status.backfill_requests += 1
            self._outbox.send(session.connection, asked.id, asked.ask)
        return wake_at

    def _turn_at(self, session: Session) -> float:
        """When every other peer's claim on what `session` would bring will have lapsed."""
        claims = (
            asked.asked_at + TURN_S
            for other in self.sessions.values()
            if other is not session and not other.backfill.is_slow
            for asked in other.backfill.asks
            if asked.ask.wanted.overlaps(session.backfill.wanted)
        )
        return max(claims, default=0.0)

    def _on_answer(self, session: Session, asked: OpenAsk, answer: Batches | Failure) -> None:
        if isinstance(answer, Failure):
            session.backfill.on_refusal(answer.message, self._outbox.clock())
        else:
            self._audit(session, session.backfill.on_page(asked, answer, self._outbox.clock()))

    def _audit(self, session: Session, faults: list[str]) -> None:
        for fault in faults:
            message = f"refused a page from {session.peer.name}: {fault}"
            self._outbox.audit_rarely("page_refused", message, peer=session.peer.name)

    def _advance(self, session: Session, now: float) -> bool:
        """Stores the first page, or meanwhile checks the next. Returns whether there was work."""
        if (batches := session.backfill.begin_storing()) is not None:
            self._store(session, batches)
            return True
        faults = session.backfill.check_some(now)
        self._audit(session, faults or [])
        return faults is not None

    def _store(self, session: Session, batches: list[Batch]) -> None:
        def stored(committed: bool) -> None:
            if not committed:
                session.backfill.on_not_stored(self._outbox.clock())
                return
            if known := self.book.peers.get(session.peer.name):
                known.status.events_received += sum(batch.count for batch in batches)
            self._found_holes(session.backfill.on_stored())
            session.note_progress(self._outbox.clock())

        if batches:
            self.holdings.store(Store(batches), stored)
        else:
            stored(True)

    # Time

    def tick(self, now: float) -> float:
        """Sends whatever is due. Returns when to call again, if no message comes first."""
        if not self.book.peers and self.holdings.is_known and now < self._record_at:
            return self._record_at
        pause_s = _FEED_PAUSE_S if self.sessions else _LONELY_FEED_PAUSE_S
        wake_at = self.holdings.tick(now, pause_s)
        for session in self.sessions.values():
            if now >= session.notice_at:
                self._outbox.send(session.connection, 0, session.notice(self.holdings.head, now))
        wake_at = min(wake_at, self._ask_in_turn(now))
        for session in self.sessions.values():
            backfill = session.backfill
            if now < backfill.retry_at:
                wake_at = min(wake_at, backfill.retry_at)
            elif self._advance(session, now):
                wake_at = now
            wake_at = min(wake_at, session.notice_at)
        if self.holdings.is_known and not self._is_recording:
            self._record(now)
        return wake_at

    def _record(self, now: float) -> None:
        """Journals new holes at once, and what is known of each peer now and then."""
        if now < self._record_at and not (self.new_holes and now >= self._holes_at):
            return
        self._record_at = now + _RECORD_INTERVAL_S
        for session in self.sessions.values():
            self.book.note(session)
        request = Store([], next(self.new_holes.pages(), Inventory()), self.book.changes())

        def stored(committed: bool) -> None:
            self._is_recording = False
            if committed:
                self.new_holes.subtract(request.holes)
                self.book.stored(request.controls)
            else:
                self._holes_at = self._outbox.clock() + ASK_RETRY_S

        if request.holes or request.controls:
            self._is_recording = True
            self.holdings.store(request, stored)
