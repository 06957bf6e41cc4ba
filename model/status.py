"""What `status` reports. Each actor fills in the part that it owns."""

from collections.abc import Collection
from itertools import islice

from msgspec import Struct, field

SYNC_BOUNDS_S = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5)
RISKS = {
    "near": "retention will soon remove events that consumer {} has not read",
    "overtaken": "events that consumer {} had not read are gone. See `tidelog consumer reset`",
}
NO_ROOM = "events that a policy spares leave no room on"

_NAMED = 5


def no_room_on(channels: Collection[str]) -> str:
    names = ", ".join(islice(channels, _NAMED)) + " and others" * (len(channels) > _NAMED)
    return f"{NO_ROOM} {names}. See `tidelog channel list`"


class ActorStatus(Struct):
    pid: int | None
    restarts: int
    rss_bytes: int = 0
    state: str = "running"
    """`starting`, `running`, `stalled` (waiting for the disk), `unresponsive` or `down`."""


class ChannelStatus(Struct):
    name: str
    events: int


class Hole(Struct):
    """Events that exist somewhere, and that this node lacks."""

    channel: str
    origin: str
    first: int
    last: int
    events: int
    origin_name: str | None = None


class PeerStatus(Struct):
    name: str
    connected: bool = False
    last_seen: str | None = None
    behind: int | None = None
    unsent: int | None = None
    backfill_requests: int = 0
    backfill_answers: int = 0
    events_received: int = 0
    key_in_use_twice: bool = False
    problem: str | None = None
    bytes_sent: int = 0
    bytes_received: int = 0
    budget_left_bytes: int | None = None
    held_by_budget: bool = False
    untaken: int | None = None
    """Like `unsent`, and also known while the peer is away."""
    holes: dict[str, int] = {}
    """The events that it lacked for good at this connection's last `sync`, by channel."""
    their_problems: list[str] = []
    """What it last said was wrong with it."""
    node_name: str | None = None
    """What it calls itself."""


class BridgeStatus(Struct):
    """The counts are since the bridge started."""

    name: str
    system: str
    address: str | None = None
    connected: bool = False
    lag: int | None = None
    """Events that wait to be sent, and messages that are known to wait to be stored."""
    problem: str | None = None
    received: int = 0
    sent: int = 0
    set_aside: int = 0
    losses: int = 0
    """How often a session was lost, the broker dropped messages, or retention took events."""


class WaitStatus(Struct):
    """Requests of one kind that the broker holds for one reason."""

    request: str
    waiting_for: str
    count: int
    longest_s: float


class Forecast(Struct):
    """How long the node can be offline, at the recent rate, before it loses what no peer has."""

    seconds: int
    channel: str
    limit: str
    """`age`, `size`, `retention_age`, `retention_size` or `disk`."""
    outcome: str
    """`drops` or `rejects`."""


class ConsumerAtRisk(Struct):
    name: str
    state: str
    """`near` if retention is about to take an event that it has not read, or `overtaken`."""


class Trimmed(Struct, array_like=True):
    segments: int
    bytes: int
    events: int
    losers: list[str]
    """Peers and consumers that had not taken all of them."""
    spared: list[str]
    """Channels whose policies kept some."""


class Counters(Struct):
    """Totals since the broker started."""

    published: int = 0
    backfilled: int = 0
    duplicates: int = 0
    groups: int = 0
    sync_seconds: float = 0.0
    syncs_within: list[int] = field(default_factory=lambda: [0] * (len(SYNC_BOUNDS_S) + 1))
    """How many groups took up to each of `SYNC_BOUNDS_S`, and longer than the bound before."""
    write_timeouts: int = 0
    write_failures: int = 0
    queue_full: int = 0
    channel_full: int = 0


class NodeStatus(Struct):
    name: str = ""
    version: str = ""
    pid: int | None = None
    healthy: bool = True
    problems: list[str] = []
    head: str | None = None
    address: str | None = None
    disk_free_bytes: int | None = None
    journal_bytes: int | None = None
    queue_bytes: int | None = None
    audit_dropped: int | None = None
    channels: list[ChannelStatus] = []
    holes: list[Hole] = []
    actors: dict[str, ActorStatus] = {}
    peers: list[PeerStatus] = []
    counters: Counters | None = None
    waits: list[WaitStatus] = []
    forecast: Forecast | None = None
    consumers_at_risk: list[ConsumerAtRisk] = []
    bridges: list[BridgeStatus] = []

    def merge(self, part: "NodeStatus") -> None:
        problems = self.problems + part.problems
        for name in self.__struct_fields__:
            if (value := getattr(part, name)) not in (None, "", [], {}):
                setattr(self, name, value)
        self.problems = list(dict.fromkeys(problems))
        self.healthy = not problems
