"""The supervisor's decisions: when an actor is started, and when it is given up for hung."""

from dataclasses import dataclass
from typing import get_args

from ...model.status import ActorStatus, NodeStatus
from ...transport.messages.internal.broker import Role
from ...transport.messages.internal.supervisor import Beat

ROLES: tuple[Role, ...] = get_args(Role)

SILENCE_S = 6.0
STARTUP_SILENCE_S = 9.0
_UNRESPONSIVE_S = 3.0
_SETTLED_S = 2.0
"""An actor that lived this long was not in a crash loop."""
_FREE_RESTARTS = 3
_FIRST_BACKOFF_S, _LONGEST_BACKOFF_S = 0.1, 5.0
_PAUSE_S = 2.0
_LONGEST_START_S = 300.0


@dataclass(slots=True)
class _Actor:
    pid: int | None = None
    state: str = "down"
    restarts: int = -1
    started_at: float = 0.0
    silent_at: float = 0.0
    heard_at: float = 0.0
    start_at: float = 0.0
    quick_deaths: int = 0
    last_exit: str = ""


class Supervision:
    def __init__(self, now: float) -> None:
        self._actors = {role: _Actor() for role in ROLES}
        self._began_at = self._checked_at = now

    @property
    def all_running(self) -> bool:
        return all(actor.state == "running" for actor in self._actors.values())

    def is_hopeless(self, now: float) -> bool:
        """For a node that has never been ready. One that has been is never given up on."""
        looping = any(actor.quick_deaths > 2 * _FREE_RESTARTS for actor in self._actors.values())
        return looping or now - self._began_at > _LONGEST_START_S

    def due(self, now: float) -> list[Role]:
        return [role for role, a in self._actors.items() if a.pid is None and now >= a.start_at]

    def next_start_at(self) -> float:
        waiting = (actor.start_at for actor in self._actors.values() if actor.pid is None)
        return min(waiting, default=float("inf"))

    def started(self, role: Role, pid: int, now: float) -> None:
        actor = self._actors[role]
        actor.pid, actor.state, actor.restarts = pid, "starting", actor.restarts + 1
        actor.started_at = actor.heard_at = now
        actor.silent_at = now + STARTUP_SILENCE_S

    def heard(self, beat: Beat, now: float) -> bool:
        """Returns whether the actor has just begun to wait for the disk."""
        actor = self._actors[beat.role]
        if actor.pid != beat.pid:
            return False
        before, actor.state = actor.state, beat.state
        actor.heard_at, actor.silent_at = now, now + SILENCE_S
        return beat.state == "stalled" != before

    def exited(self, role: Role, how: str, now: float) -> float:
        """Returns how long its successor has to wait."""
        actor = self._actors[role]
        actor.quick_deaths = actor.quick_deaths + 1 if now - actor.started_at < _SETTLED_S else 0
        excess = min(actor.quick_deaths - _FREE_RESTARTS, 16)
        delay_s = min(_FIRST_BACKOFF_S * 2**excess, _LONGEST_BACKOFF_S) if excess >= 0 else 0.0
        actor.pid, actor.state, actor.last_exit, actor.start_at = None, "down", how, now + delay_s
        return delay_s

    def hung(self, now: float) -> list[Role]:
        """The actors to kill. Each is named once."""
        paused_s, self._checked_at = now - self._checked_at, now
        hung = []
        for role, actor in self._actors.items():
            if paused_s > _PAUSE_S:  # It is the supervisor that was not listening.
                actor.silent_at += paused_s
            elif actor.pid is not None and now > actor.silent_at:
                actor.silent_at = float("inf")
                hung.append(role)
        return hung

    def report(self, now: float) -> NodeStatus:
        status = NodeStatus()
        for role, actor in self._actors.items():
            state = actor.state
            if actor.pid is not None and now - actor.heard_at > _UNRESPONSIVE_S:
                state = "unresponsive"
            status.actors[role] = ActorStatus(actor.pid, max(0, actor.restarts), state=state)
            looping = state != "running" or now - actor.started_at < _SETTLED_S
            if actor.quick_deaths >= _FREE_RESTARTS and looping:
                status.problems.append(f"the {role} keeps dying; last time it {actor.last_exit}")
            elif state == "stalled":
                status.problems.append(f"the {role} is stalled, waiting for the disk")
            elif state != "running":
                status.problems.append(f"the {role} is {state}")
        return status
