"""Backfill with every peer at once.

Each side offers what it holds, and the other asks for what it lacks of that. A message, a commit
or a timer wakes the sessions that it concerns, and a tick tends only those.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice

from ...model.batch import Fetched
from ...model.columns import MALFORMED
from ...model.errors import UnsupportedError
from ...model.grants import Peer
from ...model.ranges import Inventory
from ...model.routes import Routes
from ...transport.messages.client import Failure
from ...transport.messages.envelope import Body, decode, refuse
from ...transport.messages.internal.link import Feed, Store
from ...transport.messages.peer import Ask, Batches, Crossing, Greet, NewCondition, Notice
from . import turns
from .agenda import Agenda
from .backfill import Backfill
from .holdings import Holdings
from .lacks import Lacks
from .lane import Lane
from .outbox import Outbox
from .pages import decode_page
from .peer_book import PeerBook
from .pipe.crossings import Arrivals
from .pipe.pipe import Piece
from .recorder import Recorder
from .serving import Serving
from .session import Session

_FEED_PAUSE_S = 0.01
_LONELY_FEED_PAUSE_S = 1.0
_CHANNELS_COMPARED = 100
_MOST_MESSAGES = 64
"""In a lane. Only answers to a peer that does not take them come to that."""


class Mesh:
    def __init__(self, outbox: Outbox, hang_up: Callable[[int, str], None]) -> None:
        self._outbox, self._hang_up = outbox, hang_up
        self.sessions: dict[int, Session] = {}
        self.routes = Routes[Session]()
        self.holdings = Holdings(outbox, self._on_feed)
        self.book = PeerBook(outbox, self.holdings)
        self.recorder = Recorder(outbox, self.holdings, self.book)
        self._lacks = Lacks(outbox, self.holdings, self.book, self.recorder.hurry)
        self.notices = 0
        """How many have come, so that those who wait on peers can tell when to look again."""
        self._serving = Serving(outbox, self.holdings, self.wake)
        self._arrivals = Arrivals()
        self._agenda = Agenda()

    def wake(self, session: Session) -> None:
        self._agenda.add(session.connection, 0.0)

    # Connections

    def open(self, connection: int, peer: Peer, greet: Greet, has_dialled: bool) -> None:
        known = self.book.peers[peer.name]
        session = Session(
            connection,
            peer,
            known.terms,
            greet,
            has_dialled,
            known.meter,
            self._outbox,
            self.holdings.full,
        )
        for other in list(known.sessions):
            if (other.instance, other.has_dialled) == (session.instance, has_dialled):
                self._hang_up(other.connection, "a newer connection has replaced this one")
            else:
                self._ping(other)
        self.sessions[connection] = session
        self.routes.add(session, session.patterns)
        self.book.opened(session, greet)
        self._choose_asker(session)
        self.holdings.catch_up(lambda: self._start(session), self.book.has_limits)

    def _ping(self, session: Session) -> None:
        if session.pipe:
            session.pipe.ping(self._outbox.clock())
            self.wake(session)

    def _choose_asker(self, changed: Session) -> None:
        for session in self.book.peers[changed.peer.name].sessions:
            for lane in session.lanes.values():
                lane.backfill.is_standby = self.book.is_standby(session)
            self.wake(session)

    def _start(self, session: Session) -> None:
        if session.connection in self.sessions:
            self._serving.start(session)

    def keep_arrived(self, connection: int) -> None:
        """A page whose last part came just before the end would otherwise cross again, whole."""
        if session := self.sessions.get(connection):
            for lane in session.lanes.values():
                for _ in ("check", "store"):
                    self._advance(session, lane, self._outbox.clock())

    def close(self, connection: int) -> None:
        if session := self.sessions.pop(connection, None):
            self.routes.remove(session, session.patterns)
            self.book.closed(session, not self.recorder.new_holes)
            self._choose_asker(session)
            self.recorder.hurry()
            self._arrivals.closed(connection)
            for id in session.serving:
                self._outbox.cancel(id)
            if session.pipe:
                session.pipe.discard()

    # From the peer

    def on_frame(self, session: Session, frame: bytes) -> None:
        """Raises `TidelogError` if the connection cannot go on."""
        assert session.pipe
        self.wake(session)
        try:
            if piece := session.pipe.receive(frame, self._outbox.clock()):
                self._on_piece(session, piece)
        except (ValueError, *MALFORMED) as error:
            raise UnsupportedError(f"a frame is malformed: {error!s:.200}.") from None

    def _on_piece(self, session: Session, piece: Piece) -> None:
        assert session.pipe
        lane = session.lanes.get(piece.priority)
        if lane is None or session.pipe.waiting_messages(piece.priority) > _MOST_MESSAGES:
            raise ValueError("it is in no lane that was agreed on, or the peer takes no answers")
        if not (whole := self._arrivals.add(session.connection, session.peer.key, piece)):
            return
        id, data = whole
        if not piece.is_part:
            envelope = decode(data or b"")
            self.handle(session, lane, envelope.id, envelope.body)
        elif asked := next((asked for asked in lane.backfill.asks if asked.id == id), None):
            if data is None:
                fault = "its parts do not add up"
                self.audit_faults(
                    session.peer.name, lane.backfill.refuse_page(fault, self._outbox.clock())
                )
            elif asked.answer and asked.checking is None and asked.batches is None:
                self._note_missing(lane, page := decode_page(data))
                lane.backfill.on_page(asked, page, self._outbox.clock())

    def handle(self, session: Session, lane: Lane, id: int, body: Body) -> None:
        self.wake(session)
        if isinstance(body, Notice):
            self._on_notice(session, lane, body)
        elif isinstance(body, Ask):
            self._lacks.on_ask(session, lane, body)
            is_served = self._serving.serve(session, lane, id, body)
            self.book.peers[session.peer.name].status.backfill_answers += is_served
        elif isinstance(body, Batches | Failure) or (session.pipe and isinstance(body, Crossing)):
            self._on_answer(session, lane, id, body)
        elif isinstance(body, NewCondition):
            self.book.set_condition(self.book.peers[session.peer.name], body.condition)
        else:
            session.send(lane, id, refuse(body))

    def _on_notice(self, session: Session, lane: Lane, notice: Notice) -> None:
        self.notices += 1
        self._note_holes(lane, notice.gone, notice.names)
        was_owed, before = lane.flush_owed, lane.their_last and lane.their_last.declined
        lane.on_notice(notice, self.holdings.held, self._outbox.clock())
        if notice.declined and not (before and before.firsts == notice.declined.firsts):
            self._lacks.on_declined(session, lane, notice.declined)
        if lane.backfill.is_standby and lane.backfill.wanted:
            # The newer connection should have brought that, and may have died in silence.
            self._ping(self.book.peers[session.peer.name].sessions[-1])
        if not was_owed:
            self._flush(session, lane)

    def _note_holes(self, lane: Lane, gone: Inventory | None, names: dict[int, str]) -> None:
        if gone:
            self.recorder.found_holes(gone.on(lane.backfill.receives), names)

    def _note_missing(self, lane: Lane, page: Batches) -> None:
        self._note_holes(lane, page.expired, page.names)
        if page.superseded:
            lane.backfill.on_superseded(page.superseded)

    def _flush(self, session: Session, lane: Lane) -> None:
        """One at a time, however many the peer asks for, or it could fill the broker's socket."""

        def caught_up() -> None:
            lane.flushed(number, self.holdings, self._outbox.clock())
            self.wake(session)
            self._flush(session, lane)

        if number := lane.flush_owed:
            self.holdings.catch_up(caught_up)

    def _on_answer(
        self, session: Session, lane: Lane, id: int, answer: Batches | Crossing | Failure
    ) -> None:
        backfill, now = lane.backfill, self._outbox.clock()
        if isinstance(answer, Crossing):
            self._arrivals.announce(session.connection, session.peer.key, lane.priority, id, answer)
        if (asked := backfill.awaited) and asked.id == id:
            if isinstance(answer, Failure):
                backfill.on_refusal(answer.message, now)
            else:
                if isinstance(answer, Batches):
                    self._note_missing(lane, answer)
                self.audit_faults(session.peer.name, backfill.on_answer(asked, answer, now))

    def audit_faults(self, name: str, faults: Iterable[str]) -> None:
        for fault in faults:
            message = f"refused a page from {name}: {fault}"
            self._outbox.audit_rarely("page_refused", message, peer=name)

    # From the broker

    def _on_feed(self, feed: Feed, after: int) -> None:
        now = self._outbox.clock()
        # First, because what was named as superseded may have been stored since.
        for (_, lane), named in self._by_lane(feed.superseded or Inventory()).items():
            lane.on_superseded(named, now)
        for (session, lane), committed in self._by_lane(feed.held).items():
            lane.on_commit(committed, after, now)
            self.wake(session)
        for (session, lane), holes in self._by_lane(feed.holes).items():
            lane.on_holes(holes, now)
            self.wake(session)
        for channel in (name for name, is_full in feed.is_full.items() if not is_full):
            for session in self.routes.near(channel):
                session.lane_of(channel).backfill.on_room(channel, now)
                self.wake(session)
        if feed.past:
            self.book.load(feed.past)
        else:
            self.book.dial_for_urgent(feed.held.channels)
            if feed.dropped and feed.dropped.channels:
                self.book.audit_drops(feed.dropped)
        if feed.removed:
            self.book.audit_retention(feed.removed)

    def _by_lane(self, inventory: Inventory) -> dict[tuple[Session, Lane], Inventory]:
        """The parts share their ranges with the whole."""
        parts: dict[tuple[Session, Lane], Inventory] = {}
        for channel, origins in inventory.channels.items() if self.sessions else ():
            for session in self.routes.near(channel):
                lane = session.lane_of(channel)
                if lane.sends(channel) or lane.backfill.receives(channel):
                    parts.setdefault((session, lane), Inventory()).channels[channel] = origins
        return parts

    # Asking and storing

    def _rivals(self, lane: Lane) -> list[Backfill]:
        channels = islice(lane.backfill.wanted.channels, _CHANNELS_COMPARED)
        near = (session.lane_of(name) for name in channels for session in self.routes.near(name))
        return [other.backfill for other in dict.fromkeys(near) if other is not lane]

    def _ask_in_turn(self, session: Session, lane: Lane, now: float) -> None:
        backfill, rivals = lane.backfill, self._rivals(lane)
        if turns.must_give_way(backfill, rivals, now):
            return
        at = min(turns.turn_at(backfill, rivals), backfill.due_since(now) + turns.LONGEST_WAIT_S)
        if at > now:
            self._agenda.add(session.connection, at)
            return
        is_alone = all(r.is_standby or not r.wanted.overlaps(backfill.wanted) for r in rivals)
        known = self.book.peers[session.peer.name]
        begun = self._arrivals.begun(session.peer.key, lane.priority) if session.pipe else None
        left = known.meter.lasting() if session.pipe else None
        session.send(lane, *backfill.ask(now, is_alone, begun, left))
        known.status.backfill_requests += 1

    def _advance(self, session: Session, lane: Lane, now: float) -> None:
        """Stores what is next, or meanwhile checks a page."""
        if (batches := lane.backfill.begin_storing()) is not None:
            self._store(session, lane, batches)
            self.wake(session)
        elif (faults := lane.backfill.check_some(now)) is not None:
            self.audit_faults(session.peer.name, faults)
            self.wake(session)

    def _store(self, session: Session, lane: Lane, batches: Sequence[Fetched]) -> None:
        def stored(declined: list[str] | None) -> None:
            self.wake(session)
            if declined is None:
                lane.backfill.on_not_stored(self._outbox.clock())
                return
            if known := self.book.peers.get(session.peer.name):
                known.status.events_received += sum([batch.count for batch in batches])
            self.recorder.found_holes(lane.backfill.on_stored(declined, self._outbox.clock()))
            lane.note_progress(self._outbox.clock(), sum([b.size for b in batches]))

        if batches:
            self.holdings.store(Store.of(batches), stored)
        else:
            stored([])

    # Time

    def tick(self, now: float) -> float:
        """Sends whatever is due. Returns when to call again, if no message comes first."""
        if not self.book.peers and self.holdings.is_known and now < self.recorder.wake_at:
            return self.recorder.wake_at
        is_awaited = self.sessions or self.book.has_urgent_channels
        follow_at = self.holdings.tick(now, _FEED_PAUSE_S if is_awaited else _LONELY_FEED_PAUSE_S)
        for connection in (due := self._agenda.take_due(now)):
            if connection in self.sessions and (why := self.sessions[connection].silence(now)):
                self._hang_up(connection, why)
        sessions = [self.sessions[connection] for connection in due if connection in self.sessions]
        lanes = [(session, lane) for session in sessions for lane in session.lanes.values()]
        for _, lane in lanes:
            if lane.backfill.pushes:
                lane.backfill.admit_pushes(now)
                lane.note_progress(now)
            if superseded := lane.backfill.take_superseded():
                self.recorder.found_superseded(superseded)
        for session in sessions:
            self._serving.send_notices(session, now, self.recorder.new_holes)
        asking = [pair for pair in lanes if pair[1].is_started and pair[1].backfill.is_due(now)]
        for pair in sorted(asking, key=lambda p: (p[1].backfill.is_slow, p[1].backfill.asked_at)):
            self._ask_in_turn(*pair, now)
        for session in sessions:
            session.pump(now)
        for session, lane in lanes:
            if now >= lane.backfill.retry_at:
                self._advance(session, lane, now)
        for session in sessions:
            self._agenda.add(session.connection, session.wake_at(now))
            self.recorder.on_traffic(session, now)
        return min(follow_at, self.recorder.tick(now), max(self._agenda.next_at, now))
