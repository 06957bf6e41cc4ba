"""`sync`: waits until this node and a peer each hold all that the other had when it was called."""

from dataclasses import dataclass, field
from functools import partial

from ...model.errors import InvalidConfigError
from ...model.filter import matches_any
from ...transport.messages.client import Failure, Sync, Synced
from .lane import Lane
from .mesh import Mesh
from .outbox import Outbox
from .report import describe
from .session import Session


@dataclass(slots=True, eq=False)
class _Wait:
    id: int
    names: list[str]
    deadline: float
    our_head: int | None = None
    flushes: dict[Lane, int] = field(default_factory=dict)
    their_heads: dict[Lane, int] = field(default_factory=dict)
    level: dict[str, Session] = field(default_factory=dict)


class Syncs:
    def __init__(self, mesh: Mesh, outbox: Outbox) -> None:
        self._mesh, self._outbox = mesh, outbox
        self._waits: list[_Wait] = []

    def begin(self, id: int, request: Sync) -> None:
        listed, holdings = self._mesh.book.peers, self._mesh.holdings
        if not listed or request.peer not in (None, *listed):
            which = f"no peer is named {request.peer}" if request.peer else "no peer is listed"
            error = InvalidConfigError(f"{which}. Add one with `tidelog peer add`.")
            self._outbox.answer_broker(id, Failure.of(error))
            return
        names = [request.peer] if request.peer else list(listed)
        wait = _Wait(id, names, self._outbox.clock() + request.timeout_s)
        self._waits.append(wait)
        holdings.catch_up(lambda: setattr(wait, "our_head", holdings.head))
        for name in names:
            self._outbox.redial(name)

    def cancel(self, id: int) -> None:
        self._waits = [wait for wait in self._waits if wait.id != id]

    def tick(self, now: float) -> float:
        for wait in list(self._waits):
            for name in wait.names:
                known = None if name in wait.level else self._mesh.book.peers.get(name)
                for session in known.sessions if known else ():
                    lanes = session.lanes.values()
                    # Each is looked at, since that is what asks for its flush.
                    if sum(self._is_level(wait, session, lane, now) for lane in lanes) == len(
                        lanes
                    ):
                        wait.level[name] = session
            if len(wait.level) == len(wait.names) or now >= wait.deadline:
                self._waits.remove(wait)
                self._answer(wait)
        return min((wait.deadline for wait in self._waits), default=float("inf"))

    def _answer(self, wait: _Wait) -> None:
        answer = partial(self._outbox.answer_broker, wait.id, self._outcome(wait))
        if self._mesh.book.is_awaited:  # Whoever synced to make room expects to find it.
            self._mesh.recorder.flush(answer)
        else:
            self._mesh.recorder.hurry()
            answer()

    def _is_level(self, wait: _Wait, session: Session, lane: Lane, now: float) -> bool:
        mesh, last = self._mesh, lane.their_last
        if wait.our_head is None or not lane.is_started:
            return False
        if lane not in wait.flushes:
            wait.flushes[lane] = lane.request_flush(now, for_sync=True)
            mesh.wake(session)
        if last is None or last.flushed < wait.flushes[lane] or last.seen is None:
            return False
        return (
            lane.backfill.position >= wait.their_heads.setdefault(lane, last.head)
            and lane.taken(mesh.holdings.head) >= wait.our_head
            and not mesh.recorder.new_holes
        )

    def _outcome(self, wait: _Wait) -> Synced:
        mesh = self._mesh
        unreached = {}
        for name in wait.names:
            if name in wait.level:
                continue
            known = mesh.book.peers.get(name)
            status = describe(mesh.book, known) if known else None
            if status is None:
                unreached[name] = "it is no longer listed"
            elif status.problem or status.behind is None or status.unsent is None:
                unreached[name] = status.problem or "it has not answered yet"
            else:
                unreached[name] = f"we lack {status.behind:,}, and it lacks {status.unsent:,}"
        waiting = [mesh.book.peers[name].peer for name in unreached if name in mesh.book.peers]
        unshared = [
            channel
            for channel in sorted(mesh.holdings.held.minus(mesh.holdings.removed.held).channels)
            if not any(s.lane_of(channel).has_all_of(channel) for s in wait.level.values())
            and not any(matches_any(peer.send + peer.receive, channel) for peer in waiting)
        ]
        return Synced(list(wait.level), unreached, unshared)
