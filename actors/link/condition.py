"""Tells each peer this node's name and problems, and tells it again when those change.

A peer hears only of the channels that it is granted, and one peer's trouble costs no other a byte.
"""

from itertools import islice

from ...model.filter import matches_any
from ...model.grants import Peer
from ...model.peer_record import LONGEST_PROBLEM, MOST_PROBLEMS, Condition
from ...model.status import NO_ROOM, no_room_on
from ...transport.messages.client import GetStatus, Status
from ...transport.messages.envelope import Body
from ...transport.messages.peer import NewCondition
from .mesh import Mesh
from .outbox import Outbox

_LOOK_S = 1.0
_FULL_CHANNELS = 20
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 3600.0
_ONLY_HEALTH = GetStatus(after="~", channels=False)
_BAD_SETTINGS = "its settings file has an error, so the last good one still holds"


class OwnCondition:
    def __init__(self, name: str, mesh: Mesh, outbox: Outbox) -> None:
        self._name, self._mesh, self._outbox = name, mesh, outbox
        self._problems: list[str] = []
        self._full: list[str] = []
        self._glimpsed: list[str] = []
        """At the last look. What passes before the next is not worth a message."""
        self._told: dict[int, Condition] = {}
        self._is_news = False
        self._look_at = self._tell_at = self._told_at = 0.0
        self._pause_s = _FIRST_PAUSE_S

    def greet(self, connection: int, peer: Peer) -> Condition:
        self._told[connection] = self.as_seen_by(peer)
        return self._told[connection]

    def closed(self, connection: int) -> None:
        self._told.pop(connection, None)

    def as_seen_by(self, peer: Peer) -> Condition:
        full = [name for name in self._full if matches_any(peer.send + peer.receive, name)]
        problems = [*self._problems, no_room_on(full)] if full else self._problems
        short = (problem[:LONGEST_PROBLEM] for problem in problems[:MOST_PROBLEMS])
        return Condition(self._name, tuple(short))

    def look(self, has_bad_settings: bool) -> None:
        """Call it often."""

        def answered(reply: Body) -> None:
            self._look_at = self._outbox.clock() + _LOOK_S
            if isinstance(reply, Status):
                self._note(reply.part.problems + [_BAD_SETTINGS] * has_bad_settings)
            if self._is_news and self._outbox.clock() >= self._tell_at:
                self._tell(self._outbox.clock())

        if self._mesh.book.peers and self._outbox.clock() >= self._look_at:
            self._look_at = float("inf")
            self._outbox.ask_broker(_ONLY_HEALTH, answered)

    def _note(self, found: list[str]) -> None:
        lasting, self._glimpsed = [own for own in found if own in self._glimpsed], found
        problems = [own for own in lasting if not own.startswith(NO_ROOM)]
        full = sorted(islice(self._mesh.holdings.full, _FULL_CHANNELS))
        self._is_news |= (problems, full) != (self._problems, self._full)
        self._problems, self._full = problems, full

    def _tell(self, now: float) -> None:
        """A problem that comes and goes is told ever more rarely, since links are metered."""
        self._is_news, has_told = False, False
        for connection, told in self._told.items():
            session = self._mesh.sessions.get(connection)
            if session is None:  # Its greeting is on the way.
                self._is_news = True
            elif session.pipe and (condition := self.as_seen_by(session.peer)) != told:
                self._told[connection], has_told = condition, True
                session.send(next(iter(session.lanes.values())), 0, NewCondition(condition))
                self._mesh.wake(session)
        if has_told:
            is_restless = now < self._told_at + 4 * self._pause_s
            longer_s = min(2 * self._pause_s, _LONGEST_PAUSE_S)
            self._pause_s = longer_s if is_restless else _FIRST_PAUSE_S
            self._told_at, self._tell_at = now, now + self._pause_s
