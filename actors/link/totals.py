"""How many events this node has had for each peer, so that one who is away still has a figure."""

from collections.abc import Iterable
from dataclasses import dataclass

from ...model.filter import matches_any
from ...model.ranges import Inventory
from ...model.routes import Routes

Grants = tuple[tuple[str, ...], tuple[str, ...]]
"""What we send, and what the peer receives. Peers with the same share a total."""


@dataclass(slots=True, eq=False)
class Total:
    grants: Grants
    held: int = 0
    gone: int = 0


class Totals:
    def __init__(self) -> None:
        self._totals: dict[Grants, Total] = {}
        self._routes = Routes[Total]()

    def __getitem__(self, grants: Grants) -> Total:
        return self._totals.get(grants) or Total(grants)

    def track(self, wanted: Iterable[Grants], held: Inventory, gone: Inventory) -> None:
        """From now on, exactly these."""
        before = self._totals
        self._totals = {grants: before.get(grants) or Total(grants) for grants in wanted}
        if new := [total for grants, total in self._totals.items() if grants not in before]:
            self._routes = _routes_of(new)
            self.add(held)
            self.remove(gone, Inventory())
        if self._totals.keys() != before.keys():
            self._routes = _routes_of(self._totals.values())

    def add(self, held: Inventory) -> None:
        for channel, origins in held.channels.items() if self._totals else ():
            for total in self._on(channel):
                total.held += Inventory({channel: origins}).count()

    def remove(self, gone: Inventory, known: Inventory) -> None:
        for channel, origins in gone.channels.items() if self._totals else ():
            for total in self._on(channel):
                spans = Inventory({channel: origins})
                total.gone += spans.count() - sum(map(known.count_in, spans))

    def shares(self, channels: Iterable[str]) -> dict[Grants, list[str]]:
        """Those that each of the tracked grants passes, in the order given."""
        shares: dict[Grants, list[str]] = {}
        for channel in channels:
            for total in self._on(channel):
                shares.setdefault(total.grants, []).append(channel)
        return shares

    def _on(self, channel: str) -> list[Total]:
        near = self._routes.near(channel)
        return [own for own in near if all(matches_any(side, channel) for side in own.grants)]


def _routes_of(totals: Iterable[Total]) -> Routes[Total]:
    routes = Routes[Total]()
    for total in totals:
        ours, theirs = total.grants
        routes.add(total, theirs if "*" in ours else ours)
    return routes
