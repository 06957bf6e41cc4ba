"""What the writer asks the reader to find, so that it can drop it."""

import msgspec
from msgspec import Struct

from .arrivals import Reading
from .ranges import Inventory
from .taken import Claim


class Marks(Struct, array_like=True, gc=False):
    """How far a channel has been looked at, so that no sweep looks there again."""

    limited: int = 0
    """For its own age and size."""
    passed: int = 0
    """For the node's retention."""


class Goal(Struct, array_like=True):
    """For one channel."""

    channel: str
    marks: Marks
    last: int
    claims: list[Claim] = []
    """Nothing goes until all of these have taken it."""
    taken: int | None = None
    """By anyone. None if the channel is for nobody in particular."""
    age_s: float | None = None
    aged: int = 0
    """Up to here, the files' own times say that all is too old."""
    excess_bytes: int = 0
    passed: int = 0
    """The node's retention has come this far."""
    is_latest: bool = False
    is_fresh: bool = False
    """What the reader remembers of this channel is void."""

    @property
    def until(self) -> int:
        return min([self.last, *(claim.position for claim in self.claims)])

    @property
    def choosy(self) -> list[Claim]:
        return [claim for claim in self.claims if claim.filter]


class Sweep(Struct, array_like=True):
    goals: list[Goal]
    readings: list[Reading]
    now_s: float
    round: int
    """It changes with the policies."""


class Finding(Struct, array_like=True):
    """What can go from one channel."""

    marks: Marks
    events: int = 0
    bytes: int = 0
    last: int = 0
    arrival_ms: int = 0
    """These two are of what expired."""
    reach: int = 0
    untaken: int = 0
    due_s: float | None = None
    """When the oldest event that stays will be too old."""
    problem: str | None = None


class Findings(Struct, array_like=True):
    channels: dict[str, Finding]
    held: Inventory = msgspec.field(default_factory=Inventory)
    superseded: Inventory = msgspec.field(default_factory=Inventory)
    places: set[int] = set()
    """The first sequence number of each batch."""
    is_partial: bool = False
