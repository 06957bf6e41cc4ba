"""`copies=N`: waits until enough peers have taken events that this node has committed.

A peer counts by its key, and only through a lane that sends it the channel.
"""

from dataclasses import dataclass, field

from ...transport.messages.client import AwaitCopies, Copied
from .mesh import Mesh
from .outbox import Outbox


@dataclass(slots=True)
class _Wait:
    request: AwaitCopies
    deadline: float
    is_offered: bool = False
    """Whether the link has heard of the events from the broker."""
    keys: set[str] = field(default_factory=set)
    hurried: set[int] = field(default_factory=set)


class Copies:
    def __init__(self, mesh: Mesh, outbox: Outbox) -> None:
        self._mesh, self._outbox = mesh, outbox
        self._waits: dict[int, _Wait] = {}
        self._notices, self._look_at = 0, float("inf")

    def begin(self, id: int, request: AwaitCopies) -> None:
        def caught_up() -> None:
            wait.is_offered, self._look_at = True, 0.0

        wait = self._waits[id] = _Wait(request, self._outbox.clock() + request.timeout_s)
        self._mesh.holdings.catch_up(caught_up)
        for known in self._mesh.book.away(request.channel):
            self._outbox.redial(known.peer.name)

    def cancel(self, id: int) -> None:
        self._waits.pop(id, None)

    def tick(self, now: float) -> float:
        if now < self._look_at and self._notices == self._mesh.notices:
            return self._look_at
        self._notices, self._look_at = self._mesh.notices, float("inf")
        for id, wait in list(self._waits.items()):
            if not wait.is_offered:
                continue
            self._count(wait, now)
            if 1 + len(wait.keys) >= wait.request.copies or now >= wait.deadline:
                del self._waits[id]
                self._outbox.answer_broker(id, Copied(1 + len(wait.keys)))
            else:
                self._look_at = min(self._look_at, wait.deadline)
        return self._look_at

    def _count(self, wait: _Wait, now: float) -> None:
        mesh, channel = self._mesh, wait.request.channel
        for session in mesh.routes.near(channel):
            lane = session.lane_of(channel)
            if not (lane.is_started and lane.sends(channel)):
                continue
            if lane.taken_of(channel, mesh.holdings.head) >= wait.request.last.seq:
                wait.keys.add(session.peer.key)
            elif session.connection not in wait.hurried:
                wait.hurried.add(session.connection)
                lane.request_flush(now, for_sync=False)
                mesh.wake(session)
