"""What a peer is told and sent: the first offer, notices and pushes, and pages for its asks."""

from collections.abc import Callable

from msgspec import msgpack
from msgspec.structs import replace

from ...model.errors import NodeUnavailableError
from ...model.peer_record import Bookmark
from ...model.ranges import Inventory
from ...transport.messages.client import Failure
from ...transport.messages.envelope import Body
from ...transport.messages.internal.reader import ReadBatches, SpansFound
from ...transport.messages.peer import Ask, Batches, Crossing, Notice
from .backfill import LARGEST_PAGE
from .first_offer import FIRST_SPANS, FirstOffer, has_more_spans
from .holdings import Holdings
from .lane import Lane, Push
from .outbox import Outbox
from .pages import compact, is_dense
from .pipe.crossings import Departures
from .session import Session

_ASKS_PER_LANE = 4
_FEW_SPANS = 8
"""An offer of no more is not worth a search for what came after the peer's bookmark."""


class Serving:
    def __init__(self, outbox: Outbox, holdings: Holdings, wake: Callable[[Session], None]) -> None:
        self._outbox, self._holdings, self._wake = outbox, holdings, wake
        self._departures = Departures()

    def _ask_broker(self, session: Session, query: Body, then: Callable[[Body], None]) -> None:
        def answered(reply: Body) -> None:
            session.serving.difference_update(request)
            then(reply)
            self._wake(session)

        request: list[int] = []  # The answer may come before the request's number is known.
        request.append(self._outbox.ask_broker(query, answered))
        session.serving.update(request)

    def start(self, session: Session) -> None:
        for lane in session.lanes.values():
            self._start_lane(session, lane)
        self._wake(session)

    def _start_lane(self, session: Session, lane: Lane) -> None:
        holdings, bookmark = self._holdings, session.their_bookmarks.get(lane.priority)
        known = lane.start(holdings, self._outbox.clock())
        is_long = has_more_spans(known, _FEW_SPANS) or lane.opening_spans > _FEW_SPANS
        if (bookmark or session.is_fragile) and is_long:
            most_spans = FIRST_SPANS if session.is_fragile else None
            first = lane.hold_back(known, holdings, most_spans)
            self._search(session, lane, first, bookmark)

    def _search(
        self, session: Session, lane: Lane, first: FirstOffer, bookmark: Bookmark | None = None
    ) -> None:
        """Finds what to offer of the first offer: that after a bookmark, or the next stretch."""
        query = first.search(bookmark)

        def answered(reply: Body) -> None:
            if not isinstance(reply, SpansFound):
                go_on(None)
            elif reply.worn:  # The link may not have heard of the last drop yet.
                self._holdings.catch_up(lambda: go_on(reply))
            else:
                go_on(reply)

        def go_on(found: SpansFound | None) -> None:
            lane.is_reading = False
            if found and bookmark:
                lane.resume(bookmark.position, found, self._holdings)
            if found and found.worn:
                lane.on_worn(found.worn, self._holdings)
            if bookmark and not found and session.is_fragile:
                self._search(session, lane, first)
            else:
                lane.on_found(found, self._outbox.clock())
            self._wake(session)

        lane.is_reading, first.is_due = True, False
        self._ask_broker(session, query, answered)

    def _go_on_offering(self, session: Session, lane: Lane, now: float) -> None:
        """Not while a page is crossing, since a notice would go before its parts."""
        first, pipe = lane.first_offer, session.pipe
        if not (first and first.is_due and first.stretch is None and pipe) or lane.is_reading:
            return
        if pipe.waiting_pages(lane.priority):
            return
        if has_more_spans(first.rest, first.most_spans or 0):
            self._search(session, lane, first)
        else:
            lane.on_found(None, now)

    # Notices

    def send_notices(self, session: Session, now: float, new_holes: Inventory) -> None:
        head, pipe = self._holdings.head, session.pipe
        for lane in session.lanes.values():
            self._go_on_offering(session, lane, now)
        clear = [lane for lane in session.lanes.values() if session.is_clear(lane)]
        if any(now >= lane.notice_at for lane in clear) or (pipe and pipe.owes_answer(now)):
            for lane in clear:
                if now >= lane.notice_at or (pipe and lane.can_ride_along(head)):
                    holes = self._holdings.holes, new_holes
                    self._send_notice(session, lane, lane.notice(head, now, holes))

    def _send_notice(self, session: Session, lane: Lane, notice: Notice | Push) -> None:
        told, names = notice if isinstance(notice, Notice) else notice.notice, self._holdings.names
        if told.gone and session.pipe:
            told.names = {origin: names[origin] for origin in told.gone.origins() & names.keys()}
        if isinstance(notice, Notice):
            is_news = notice.offered or notice.gone or notice.start or notice.is_stretch
            session.send(lane, 0, notice, is_news=bool(is_news or lane.is_flushing))
            return

        def read(page: Body) -> None:
            lane.is_reading = False
            if isinstance(page, Batches) and not page.truncated:
                lane.on_pushed(told.head, len(page.batches))
                # Its notice says where it ends, and a zero compresses better.
                told.offered, told.push = Inventory(), compact(replace(page, position=0))
            session.send(lane, 0, told, is_dense=bool(told.push and is_dense(told.push)))

        lane.is_reading = True
        self._ask_broker(session, notice.read, read)

    # Pages

    def serve(self, session: Session, lane: Lane, id: int, ask: Ask) -> bool:
        """False if the peer has too many asks open."""
        pipe = session.pipe
        waiting = pipe.waiting_pages(lane.priority) if pipe else 0
        if len(session.serving) >= _ASKS_PER_LANE * len(session.lanes) or waiting >= _ASKS_PER_LANE:
            session.send(lane, id, Failure.of(NodeUnavailableError("too many asks at once.")))
            return False
        if not (pipe and ask.goes_on):
            lane.their_wanted = msgpack.encode(ask.wanted.on(lane.sends))
        query = ReadBatches(lane.their_wanted, ask.after, ask.until, ask.max_bytes, bool(pipe))
        if pipe and ask.begun and ask.after < ask.begun.position <= ask.until:
            query.until, query.max_bytes = ask.begun.position, 2 * LARGEST_PAGE
        stops_short = query.until < ask.until

        def read(page: Body) -> None:
            if isinstance(page, Batches):
                page.truncated |= stops_short
                lane.on_served(page.truncated, self._outbox.clock())
                if pipe and is_dense(page := compact(page)):
                    self._send_in_parts(session, lane, id, page, ask.begun)
                    return
            session.send(lane, id, page)

        self._ask_broker(session, query, read)
        return True

    def _send_in_parts(
        self, session: Session, lane: Lane, id: int, page: Batches, begun: Crossing | None
    ) -> None:
        assert session.pipe
        contents = msgpack.encode(replace(page, position=0, truncated=False))
        try:
            digest, view = self._departures.hold(session.peer.key, contents)
        except NodeUnavailableError as error:
            self._outbox.audit_limit(error, session.peer.key)
            session.send(lane, id, Failure.of(error))
            return
        skipped = min(begun.skipped, len(view) - 1) if begun and begun.digest == digest else 0
        session.send(lane, id, Crossing(page.position, page.truncated, digest, skipped))
        session.pipe.send_parts(lane.priority, view[skipped:])
