"""Carries out faults, from outside the nodes, and times each recovery.

Every fault has a thread to itself and undoes itself, so faults overlap freely. A recovery time
therefore includes any other fault that got in its way.
"""

import math
import threading
import time
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass

import psutil

from ...client import NodeUnavailableError, TidelogError
from .channels import ALARMS
from .cluster import Cluster
from .history import Violation, ViolationKind
from .member import Member
from .rewrites import Rewrite
from .schedule import Actor, Fault, FaultKind, Link

_POLL_S = 0.05
_SYNC_S = 1.0


@dataclass(frozen=True, slots=True)
class Survived:
    fault: Fault
    recovery_s: float | None
    """From an actor's kill until its successor runs, from a node's restart until it is ready, or
    from a link's healing until its ends are level, or one has declined a full channel. None for a
    pause, which rebuilds nothing.
    """
    during: Collection[Rewrite] = ()
    """Of a kill: what its node was rewriting."""


class Injector:
    """A fault whose target is already down is skipped, and not counted."""

    def __init__(self, cluster: Cluster, violations: list[Violation]) -> None:
        self._cluster, self._violations = cluster, violations
        self.survived: list[Survived] = []
        self._levels = {link: _Level(cluster, link) for link in cluster.proxies}
        self._healing = threading.Event()
        self._is_abandoned = False
        self._deadline = math.inf
        """Set by healing. Until then, a later fault may be what holds a recovery up."""

    def heal(self, patience_s: float) -> None:
        """Cuts short every fault that is under way."""
        self._deadline = time.monotonic() + patience_s
        self._healing.set()

    def abandon(self) -> None:
        """Heals, and no longer waits for recoveries."""
        self._is_abandoned = True
        self._healing.set()

    def inject(self, fault: Fault) -> None:
        match fault.kind, fault.target:
            case FaultKind.KILL_ACTOR, Actor() as actor:
                self._kill_actor(fault, actor)
            case FaultKind.PAUSE_ACTOR, Actor() as actor:
                self._pause_actor(fault, actor)
            case FaultKind.KILL_NODE, str(name):
                self._kill_node(fault, self._cluster.members[name])
            case FaultKind.CLOSE_LINK, Link() as link:
                self._impair_link(fault, link, self._cluster.proxies[link].closed())
            case FaultKind.SILENCE_LINK, Link() as link:
                self._impair_link(fault, link, self._cluster.proxies[link].silent())
            case FaultKind.SLOW_LINK | FaultKind.FLAP_LINK, Link() as link if fault.bytes_per_s:
                self._impair_link(fault, link, self._cluster.proxies[link].slow(fault.bytes_per_s))
            case _:
                raise AssertionError(fault)

    def _kill_actor(self, fault: Fault, actor: Actor) -> None:
        member = self._cluster.members[actor.node]
        if (process := member.find(actor.role)) is None:
            return
        during = member.rewrites()
        try:
            process.kill()
        except psutil.NoSuchProcess:
            return

        def is_replaced() -> bool:
            if (status := member.status()) is None:
                return False
            successor = status.actors[actor.role]
            return successor.pid != process.pid and successor.state == "running"

        otherwise = f"its {actor.role} was not replaced"
        self._await_recovery(fault, member, is_replaced, otherwise, during)

    def _pause_actor(self, fault: Fault, actor: Actor) -> None:
        if (process := self._cluster.members[actor.node].find(actor.role)) is None:
            return
        try:
            process.suspend()
        except psutil.NoSuchProcess:
            return
        self._healing.wait(fault.length_s)
        with suppress(psutil.NoSuchProcess):
            process.resume()
        self.survived.append(Survived(fault, None))

    def _kill_node(self, fault: Fault, member: Member) -> None:
        # A restart would hide that the node had stopped by itself.
        if member.has_quit() or not member.kill():
            return
        during = member.rewrites()
        self._healing.wait(fault.length_s)
        restarted_at = time.monotonic()
        try:
            member.start()
        except TidelogError as error:
            self._give_up(member, f"it did not start again: {error.code}: {error}")
        else:
            self.survived.append(Survived(fault, time.monotonic() - restarted_at, during))

    def _impair_link(
        self, fault: Fault, link: Link, impaired: AbstractContextManager[None]
    ) -> None:
        member = self._cluster.members[link.dialler]
        with impaired:
            if fault.flaps:
                self._flap(fault, link)
            else:
                self._healing.wait(fault.length_s)
        healed_at = time.monotonic()

        def is_level() -> bool:
            return self._levels[link].since(healed_at, may_decline=not self._healing.is_set())

        self._await_recovery(fault, member, is_level, f"it never caught up with {link.listener}")

    def _flap(self, fault: Fault, link: Link) -> None:
        for flap in fault.flaps:
            if self._healing.wait(flap.up_s):
                return
            with self._cluster.proxies[link].closed():
                self._healing.wait(flap.down_s)

    def _await_recovery(
        self,
        fault: Fault,
        member: Member,
        has_recovered: Callable[[], bool],
        otherwise: str,
        during: Collection[Rewrite] = (),
    ) -> None:
        began_at = time.monotonic()
        while not self._is_abandoned:
            if has_recovered():
                self.survived.append(Survived(fault, time.monotonic() - began_at, during))
                return
            if time.monotonic() > self._deadline:
                self._give_up(member, otherwise)
                return
            time.sleep(_POLL_S)

    def _give_up(self, member: Member, detail: str) -> None:
        self._violations.append(Violation(ViolationKind.NOT_RECOVERED, member.name, detail))


class _Level:
    """When a link's ends were last level. All its faults share one `sync` at a time, so that
    waiting does not become the load that holds them up."""

    def __init__(self, cluster: Cluster, link: Link) -> None:
        self._member, self._peer = cluster.members[link.dialler], link.listener
        self._asking = threading.Lock()
        self._level_at = -math.inf

    def since(self, moment: float, may_decline: bool) -> bool:
        if self._level_at < moment and self._asking.acquire(blocking=False):
            try:
                asked_at = time.monotonic()
                if self._syncs() or (may_decline and self._is_held_by_a_full_channel()):
                    self._level_at = asked_at
            finally:
                self._asking.release()
        return self._level_at >= moment

    def _syncs(self) -> bool:
        try:
            self._member.bus.sync(self._peer, _SYNC_S)
        except NodeUnavailableError:
            return False
        return True

    def _is_held_by_a_full_channel(self) -> bool:
        """It names that channel in its problem, and only channels of alarms can be full."""
        with suppress(NodeUnavailableError):
            for peer in self._member.bus.status(channels=False)["peers"]:
                if peer["name"] == self._peer:
                    return ALARMS.removesuffix("*") in (peer["problem"] or "")
        return False
