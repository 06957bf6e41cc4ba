"""Backfill with every peer at once: who is asked for what, and when.

Each side offers what it holds, and the other asks for what it lacks of that. Live traffic and
catch-up are the same pull. Peers that offer the same events take turns, so an event crosses to a
node about once; peers that offer different ones are pulled side by side.
"""

from itertools import chain

from ...model.errors import NodeUnavailableError
from ...model.grants import Peer
from ...model.ranges import Inventory
from ...transport.messages.client import Failure
from ...transport.messages.envelope import Body, refuse
from ...transport.messages.internal import Backfill, Feed
from ...transport.messages.peer import Ask, Batches, Greet, Notice
from .holdings import Holdings
from .peer_book import PeerBook
from .ports import Ports
from .session import Session
from .sink import TURN_S, Pull

_FEED_PAUSE_S = 0.01
_LONELY_FEED_PAUSE_S = 1.0
_STORE_RETRY_S = 0.2
_ASK_RETRY_S = 1.0
_RECORD_INTERVAL_S = 5.0
_LONGEST_WAIT_S = 5 * TURN_S
_MAX_ASKS_SERVED = 4
_MAX_HOLES = 200_000


def _is_waiting_on(holder: Session, other: Session) -> bool:
    sink = other.sink
    return not (sink.pulls or sink.is_slow) and sink.wanted.overlaps(holder.sink.wanted)


class Mesh:
    def __init__(self, ports: Ports) -> None:
        self._ports = ports
        self.sessions: dict[int, Session] = {}
        self.holdings = Holdings(ports, self._on_feed)
        self.book = PeerBook(ports)
        self.new_holes = Inventory()
        """Holes that are not in the journal yet."""
        self._is_recording = False
        self._record_at = self._holes_at = 0.0
        self._due_since: dict[int, float] = {}

    def open(self, connection: int, peer: Peer, greet: Greet) -> None:
        session = self.sessions[connection] = Session(connection, peer, greet, self._ports.clock())
        self.book.pages[peer.name].status.problem = None
        self.holdings.catch_up(lambda: session.start(self.holdings, self._ports.clock()))

    def close(self, connection: int) -> Session | None:
        self._due_since.pop(connection, None)
        if session := self.sessions.pop(connection, None):
            self.book.note(session)
        return session

    def handle(self, session: Session, id: int, body: Body) -> None:
        if isinstance(body, Notice):
            self._on_notice(session, body)
        elif isinstance(body, Ask):
            self._serve(session, id, body)
        elif not isinstance(body, Batches | Failure):
            self._ports.send(session.connection, id, refuse(body))
        elif (pull := session.sink.awaited) and pull.id == id:
            self._on_answer(session, pull, body)

    def _on_feed(self, feed: Feed, relayed: bool) -> None:
        now = self._ports.clock()
        for session in self.sessions.values():
            session.on_feed(feed, relayed, now)
        if feed.floor:
            if feed.peers is not None:
                self.book.load(feed.peers, feed.floor)
            for session in self.sessions.values():
                self.book.note(session)
            self.book.audit_retention(feed.floor)

    def _on_notice(self, session: Session, notice: Notice) -> None:
        holdings, clock = self.holdings, self._ports.clock
        if notice.gone:
            self._found_holes(notice.gone.on(session.sink.flows))
        if notice.flush > session.flush_asked:
            number = session.flush_asked = notice.flush
            holdings.catch_up(lambda: session.flushed(number, clock()))
        session.on_notice(notice, holdings.held, clock())

    def _found_holes(self, missing: Inventory) -> None:
        if not (holes := missing.minus(self.holdings.held).minus(self.holdings.holes)):
            return
        # Every checkpoint holds every hole, so no peer may add them without end.
        if sum(1 for _ in chain(holes, self.new_holes, self.holdings.holes)) > _MAX_HOLES:
            self._ports.audit_rarely("hole", "there are more holes than can be recorded")
        else:
            self.new_holes.update(holes)

    # Answering

    def _serve(self, session: Session, id: int, ask: Ask) -> None:
        def answered(reply: Body) -> None:
            session.serving -= 1
            if session.connection in self.sessions:
                self._ports.send(session.connection, id, reply)

        session.serving += 1
        if session.serving > _MAX_ASKS_SERVED:
            answered(Failure.of(NodeUnavailableError("too many asks at once.")))
        else:
            self.book.pages[session.peer.name].status.backfill_answers += 1
            ask.wanted = ask.wanted.on(session.sends)
            self._ports.ask_broker(ask, answered)

    # Asking

    def _ask_in_turn(self, now: float) -> float:
        due = [s for s in self.sessions.values() if s.is_started and s.sink.is_due(now)]
        self._due_since = {s.connection: self._due_since.get(s.connection, now) for s in due}
        wake_at = float("inf")
        for session in sorted(due, key=lambda s: (s.sink.is_slow, s.sink.asked_at)):
            if session.sink.pulls and any(_is_waiting_on(session, other) for other in due):
                continue  # Asking ahead would keep the turn for ever.
            turn_at = min(
                self._turn_at(session), self._due_since[session.connection] + _LONGEST_WAIT_S
            )
            if turn_at > now:
                wake_at = min(wake_at, turn_at)
                continue
            pull = session.sink.ask(now)
            self.book.pages[session.peer.name].status.backfill_requests += 1
            self._ports.send(session.connection, pull.id, pull.ask)
        return wake_at

    def _turn_at(self, session: Session) -> float:
        """When every other peer's claim on what `session` would bring will have lapsed."""
        claims = (
            pull.asked_at + TURN_S
            for other in self.sessions.values()
            if other is not session and not other.sink.is_slow
            for pull in other.sink.pulls
            if pull.ask.wanted.overlaps(session.sink.wanted)
        )
        return max(claims, default=0.0)

    def _on_answer(self, session: Session, pull: Pull, answer: Batches | Failure) -> None:
        sink, now = session.sink, self._ports.clock()
        if isinstance(answer, Failure):
            problem = f"it cannot serve backfill: {answer.message:.500}"
            sink.pulls.pop()  # The page before it is good, and is still stored.
            sink.problem, sink.retry_at = problem, now + _ASK_RETRY_S
            return
        try:
            sink.on_page(pull, answer, now)
        except ValueError as error:
            self._refuse(session, str(error), whole=True)

    def _refuse(self, session: Session, fault: str, whole: bool) -> None:
        if whole:
            session.sink.on_failure(None, self._ports.clock() + _ASK_RETRY_S)
        session.sink.problem = f"a page was refused: {fault}"
        message = f"refused a page from {session.peer.name}: {fault}"
        self._ports.audit_rarely("page_refused", message, peer=session.peer.name)

    def _advance(self, session: Session) -> bool:
        """Stores the first page, or meanwhile checks the next. Returns whether there was work."""
        for pull in session.sink.pulls:
            if pull.page and pull.batches is None:
                self._check(session, pull)
                return True
            if pull.page and not pull.is_storing and pull is session.sink.pulls[0]:
                self._store(session, pull)
                return True
        return False

    def _check(self, session: Session, pull: Pull) -> None:
        try:
            for fault in session.sink.check(pull):
                self._refuse(session, fault, whole=False)
        except ValueError as error:
            self._refuse(session, str(error), whole=True)

    def _store(self, session: Session, pull: Pull) -> None:
        sink, batches, pull.is_storing = session.sink, pull.batches or [], True

        def stored(committed: bool) -> None:
            now, pull.is_storing = self._ports.clock(), False
            if not committed:
                sink.retry_at = now + _STORE_RETRY_S
                return
            if page := self.book.pages.get(session.peer.name):
                page.status.events_received += sum(batch.count for batch in batches)
            self._found_holes(sink.on_stored())
            session.note_progress(now)

        if batches:
            self.holdings.store(Backfill(batches), stored)
        else:
            stored(True)

    # Time

    def tick(self, now: float) -> float:
        """Sends whatever is due. Returns when to call again, if no message comes first."""
        if not self.book.pages and self.holdings.is_known and now < self._record_at:
            return self._record_at
        pause_s = _FEED_PAUSE_S if self.sessions else _LONELY_FEED_PAUSE_S
        wake_at = self.holdings.tick(now, pause_s)
        for session in self.sessions.values():
            if now >= session.notice_at:
                self._ports.send(session.connection, 0, session.notice(self.holdings.head, now))
        wake_at = min(wake_at, self._ask_in_turn(now))
        for session in self.sessions.values():
            sink = session.sink
            if now < sink.retry_at:
                wake_at = min(wake_at, sink.retry_at)
            elif self._advance(session):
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
        request = Backfill([], self.new_holes.copy(), self.book.changes())

        def stored(committed: bool) -> None:
            self._is_recording = False
            if committed:
                self.new_holes.subtract(request.holes)
                self.book.stored(request.controls)
            else:
                self._holes_at = self._ports.clock() + _ASK_RETRY_S

        if request.holes or request.controls:
            self._is_recording = True
            self.holdings.store(request, stored)
