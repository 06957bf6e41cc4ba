"""Who is in the fleet, with which settings, policies and grants."""

from simulation.fleet.box import Box
from simulation.links import Line, connect
from tidelog.actors.link.pipe.meter import cost
from tidelog.model.grants import Peer
from tidelog.model.policies import Policy
from tidelog.model.settings import Settings

DAY_S = 86_400
RIGHT_TIME = 1.7e9
CONFIG, PAGER = "config", "pager"
IMAGE_BYTES = 12_000
SLOW_RATE = 500
LINGER_S = 300
AMPLE_BUDGET = "50MB/30d"
PING_BYTES = 2 * cost(8)
DISK_BYTES = 400_000
"""A year of daily work and weekly restarts leaves some 50 kB in each copy of the state log."""

_KINDS = "alarms", "readings", "images", "logs"


class Fleet:
    """Sizes are scaled down, and periods follow the time from one shift to the next."""

    def __init__(self, world, gateways, shift_s):
        self.world, self._shift_s = world, shift_s
        self.hub = self._box("hub", retention_size=30_000 * (gateways + 1))
        self.hub.set_policies([Policy(CONFIG, latest=True)])
        self.gateways = [self._gateway(number) for number in range(gateways)]

        self.old = self._station("old", 10_000, is_old=True)
        """It speaks the protocol of release 1, which is never quiet, so it is mostly off."""
        self._link(self.old, Line(20_000, 0.05))

        self.remote = self._station("remote", 10_000)
        """It has no link, and is served by a stick."""
        self.remote.peers[self.hub] = Peer("hub", "hub", None, ("*",), ("*",))
        self._grant(self.remote)

        self.stranger = self._box("stranger")
        """It dials the hub, which does not list it."""
        connect(self.stranger, self.hub)
        del self.hub.peers[self.stranger]

        self.stations = [*self.gateways, self.old, self.remote]
        self.members = [self.hub, *self.stations]

    def _box(self, name, is_old=False, retention_size=None):
        settings = Settings(
            name=name,
            cache_size=4000,
            dedup_ids=10,
            segment_size=20_000,
            retention_size=retention_size,
        )
        box = Box(self.world, settings, is_old)
        box.clock_error = RIGHT_TIME
        return box

    def _station(self, name, retention_size, is_old=False):
        station, alarms = self._box(name, is_old, retention_size), f"alarms.{name}"
        station.disk.capacity = DISK_BYTES
        station.set_policies(
            [
                Policy(alarms, priority="high", until_peer=("hub",)),
                Policy(f"images.{name}", priority="low", size=3 * IMAGE_BYTES),
                Policy(f"logs.{name}", age=2.5 * self._shift_s),
                Policy(CONFIG, latest=True),
            ]
        )
        self.hub.set_policies([Policy(alarms, until_consumer=(PAGER,))])
        return station

    def _gateway(self, number):
        """Every second one has a budget that its images overrun."""
        gateway = self._station(f"g{number}", 40_000)
        ping, period_s = min(self._shift_s / 2, DAY_S), round(2 * self._shift_s)
        tight = f"{20_000 + round(PING_BYTES * period_s / ping)}B/{period_s}s"
        budget = tight if number % 2 else AMPLE_BUDGET
        line = Line(SLOW_RATE if number < 2 else self.world.random.choice((SLOW_RATE, 5000)), 0.3)
        self._link(gateway, line, ping=ping, linger=LINGER_S, budget=(budget,))
        return gateway

    def _link(self, station, line, **flags):
        connect(station, self.hub, line, **flags)
        self._grant(station)

    def _grant(self, station):
        """A station would send and take everything, so only the hub's grants hold it back."""
        shared = () if station.is_old else (CONFIG,)
        own = tuple(f"{kind}.{station.name}" for kind in _KINDS)
        self.hub.peers[station] = Peer(station.name, station.name, None, shared, own + shared)
