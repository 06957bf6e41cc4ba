"""The nodes of a run, and the links between them."""

import time
from pathlib import Path

from ...client import NodeUnavailableError
from ..common.proxy import Proxy
from .channels import set_policies
from .history import Violation, ViolationKind
from .member import Member
from .schedule import Link, Schedule

_POLL_S = 0.1


class Cluster:
    def __init__(self, schedule: Schedule, folder: Path) -> None:
        self.members = {name: Member(name, folder) for name in schedule.nodes}
        self.proxies: dict[Link, Proxy] = {
            link: Proxy(self.members[link.listener].address) for link in schedule.links
        }

    def start(self) -> None:
        nodes = {name: member.start() for name, member in self.members.items()}
        for link, proxy in self.proxies.items():
            dialler, listener = nodes[link.dialler], nodes[link.listener]
            listener.add_peer(link.dialler, dialler.key)
            dialler.add_peer(link.listener, listener.key, proxy.address)
            self.members[link.listener].peers.append(link.dialler)
            self.members[link.dialler].peers.append(link.listener)
        for name, node in nodes.items():
            set_policies(node.set_channel, name, has_peers=bool(self.proxies))

    def stop(self) -> None:
        for member in self.members.values():
            member.retire()
        for proxy in self.proxies.values():
            proxy.stop()

    def note_packs(self) -> None:
        for member in self.members.values():
            member.note_packs()

    def quitters(self) -> list[Violation]:
        return [
            Violation(ViolationKind.NOT_RECOVERED, name, "it stopped by itself; see its audit")
            for name, member in self.members.items()
            if member.has_quit()
        ]

    def converge(self, patience_s: float) -> list[Violation]:
        """Syncs until a whole round moves no head, since one round may carry an event one hop."""
        deadline = time.monotonic() + patience_s
        heads: dict[str, str] = {}
        while True:
            before, heads, violations = heads, {}, []
            for name, member in self.members.items():
                try:
                    heads[name] = self._level(member, max(_POLL_S, deadline - time.monotonic()))
                except NodeUnavailableError as error:
                    violations.append(Violation(ViolationKind.NOT_RECOVERED, name, str(error)))
            if heads == before and not violations:
                return []
            if time.monotonic() > deadline:
                restless = Violation(ViolationKind.DIVERGED, None, "events never stopped arriving")
                return violations or [restless]
            time.sleep(_POLL_S)

    def _level(self, member: Member, timeout_s: float) -> str:
        """Returns the node's head, once it is healthy and level with its peers."""
        if self.proxies:
            member.bus.sync(timeout=timeout_s)
        status = member.bus.status()
        if not status["healthy"]:
            raise NodeUnavailableError("; ".join(status["problems"]))
        return str(status["head"])
