"""What a peer has pushed, and what it has offered after that, until its turn to be stored.

Invariant: these leave in the order of the peer's journal. A pushed batch waits for all that the
peer had before it, or a reply could overtake its question. In a mesh that is usually on its way
from its own origin, so it is asked for only if it has not come after a moment.
"""

from collections import deque
from dataclasses import dataclass, field

from ...model.batch import Batch
from ...model.limits import KIB
from ...model.ranges import Inventory, Span

PUSH_BYTES = 128 * KIB
"""More news than this is offered, and asked for in pages."""
STANDING_BYTES = 4 * PUSH_BYTES
"""The credit of a standing ask: what may be pushed and not yet reported as stored."""

_GRACE_S = 0.5


@dataclass(slots=True)
class _Stretch:
    """Of the peer's journal: first what is only offered, and then batches."""

    arrived_at: float
    offered: Inventory = field(default_factory=Inventory)
    batches: list[Batch] = field(default_factory=list)
    head: int = 0
    """If a notice ends with it."""


class Pushes:
    def __init__(self) -> None:
        self.lacking = Inventory()
        """All that is named in here, and not committed."""
        self._stretches: deque[_Stretch] = deque()
        self._bytes = 0
        self.wake_at = float("inf")

    def __bool__(self) -> bool:
        return bool(self._stretches)

    def has_room(self, batches: list[Batch]) -> bool:
        return self._bytes + sum([batch.size for batch in batches]) <= 2 * STANDING_BYTES

    def add(self, items: list[Span | Batch], head: int, now: float) -> None:
        """One notice's news that this node lacks, in order."""
        stretches = self._stretches
        for item in items:
            last, is_batch = stretches[-1] if stretches else None, isinstance(item, Batch)
            if last is None or (last.head if is_batch else last.batches):
                stretches.append(_Stretch(now))
            if isinstance(item, Batch):
                stretches[-1].batches.append(item)
                self.lacking.add(*item.span)
                self._bytes += item.size
            else:
                stretches[-1].offered.add(*item)
                self.lacking.add(*item)
        if stretches:
            stretches[-1].head = head

    def arrived_at(self, wanted: Inventory) -> float | None:
        """Of the first batch in here that is `wanted`."""
        having = (s for s in self._stretches if any(wanted.has_any(*b.span) for b in s.batches))
        return next((stretch.arrived_at for stretch in having), None)

    def take(self, now: float) -> tuple[Inventory, list[Batch], int]:
        """Either what must be asked for, or batches to store. With that done, the peer's journal
        is covered up to the place that comes third, unless it is 0."""
        batches: list[Batch] = []
        head, self.wake_at = 0, float("inf")
        while self._stretches:
            stretch = self._stretches[0]
            stretch.offered = stretch.offered.shared_with(self.lacking)
            if stretch.offered:
                if batches or now < stretch.arrived_at + _GRACE_S:
                    self.wake_at = stretch.arrived_at + _GRACE_S
                    break
                wanted, stretch.offered = stretch.offered, Inventory()
                self.lacking.subtract(wanted)
                return wanted, [], head
            self._stretches.popleft()
            self._bytes -= sum([batch.size for batch in stretch.batches])
            batches += [batch for batch in stretch.batches if self.lacking.has_any(*batch.span)]
            head = stretch.head or head
        return Inventory(), batches, head
