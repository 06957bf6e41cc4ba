"""Writes that have not been answered, bounded in bytes and in time."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum
from typing import ClassVar, Protocol

from ...model.limits import KIB, MIB
from ...model.steps import Steps
from ...transport.messages.envelope import Body
from ..turns import Turns
from .draft import Draft
from .outbox import OWNER, Caller
from .tasks import Task, Work

PEERS = "peers"
"""The asker for all of backfill."""

ID_WEIGHT = 64
"""Judging one given id takes about as long as writing this many bytes of a group."""

_SMALL_BYTES = 64 * KIB
_GROUP_BYTES = 4 * MIB
_GROUP_WRITES = 2000


class Proposal(Protocol):
    """What one kind of request does on its way into the journal."""

    name: ClassVar[str]
    weight: int
    """About the bytes that it holds, and once prepared, the work that it is for a group."""

    def prepare(self) -> Work[Body | None]:
        """Does all that need not be done in turn. A reply ends the write."""

    def join(self, draft: Draft) -> Steps[Body | None]:
        """Adds its changes to `draft`. A reply is sent at once, so it must not depend on the
        group. With none, the write shares the group's fate. It may be asked to join again."""

    def committed(self) -> Body: ...

    def ended(self) -> None:
        """It has been answered, one way or another."""


class Stage(Enum):
    """Each value completes "waiting for"."""

    PREPARING = "its checks"
    LINED_UP = "a place in a group"
    GROUPED = "the disk"
    ANSWERED = "nothing"


@dataclass(slots=True, eq=False)
class Write:
    """A request that needs the journal. It is answered exactly once."""

    proposal: Proposal
    callers: list[Caller]
    asker: str
    arrived_at: float
    timeout_s: float
    stage: Stage = Stage.PREPARING
    preparing: Task | None = None
    delayed_by: str | None = None
    """What took up much of its time before it lined up, if anything did."""
    size: int = field(init=False)
    deadline: float = field(init=False)
    join_by: float = field(init=False)

    def __post_init__(self) -> None:
        self.size = self.proposal.weight
        self.deadline = self.arrived_at + self.timeout_s
        # Nearly expired writes would sink every group that they joined, long after a stall.
        self.join_by = self.deadline - self.timeout_s / 4

    @property
    def is_small(self) -> bool:
        return self.proposal.weight <= _SMALL_BYTES

    @property
    def waiting_for(self) -> str:
        wait = self.preparing and self.preparing.wait
        return wait.what if wait else self.stage.value


class WriterQueue:
    """No asker starves another, and bulk does not starve small writes.

    Peers together, or one remote client, may fill half of it, and large writes seven eighths. A
    write is always let in if its share is empty. Askers take turns, and each group has room for
    both sizes.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self.bytes = self._large_bytes = 0
        self._by_asker = Counter[str]()
        self._unanswered: dict[float, dict[Write, None]] = {}
        """For each timeout, in the order of arrival, and so of deadlines."""
        self._small, self._large = Turns[Write](), Turns[Write]()

    def __iter__(self) -> Iterator[Write]:
        for writes in self._unanswered.values():
            yield from writes

    @property
    def is_empty(self) -> bool:
        return not any(self._unanswered.values())

    @property
    def has_line(self) -> bool:
        return bool(self._small or self._large)

    def admit(self, write: Write) -> bool:
        size, own, is_large = write.size, self._by_asker[write.asker], write.size > _SMALL_BYTES
        if own and write.asker != OWNER and own + size > self._max_bytes // 2:
            return False
        if is_large:
            if self._large_bytes and self.bytes + size > self._max_bytes * 7 // 8:
                return False
            self._large_bytes += size
        elif self.bytes > self._large_bytes and self._is_full_for_small(size):
            return False
        self.bytes += size
        self._by_asker[write.asker] = own + size
        self._unanswered.setdefault(write.timeout_s, {})[write] = None
        return True

    def _is_full_for_small(self, size: int) -> bool:
        # One large write can be more than the whole queue.
        large_bytes = min(self._large_bytes, self._max_bytes * 7 // 8)
        return self.bytes - self._large_bytes + large_bytes + size > self._max_bytes

    def release(self, write: Write) -> None:
        write.stage = Stage.ANSWERED
        self.bytes -= write.size
        self._large_bytes -= write.size if write.size > _SMALL_BYTES else 0
        self._by_asker[write.asker] -= write.size
        del self._unanswered[write.timeout_s][write]

    def line_up(self, write: Write) -> None:
        write.stage = Stage.LINED_UP
        (self._small if write.is_small else self._large).add(write.asker, write)

    def put_back(self, writes: list[Write]) -> None:
        for write in reversed(writes):
            write.stage = Stage.LINED_UP
            (self._small if write.is_small else self._large).add_first(write.asker, write)

    def take(self) -> Iterator[Write]:
        """The writes for one group. The small ones are taken last, so they wait in it least."""
        for line in (self._large, self._small):
            weight = count = 0
            while line and weight < _GROUP_BYTES and count < _GROUP_WRITES:
                if (write := line.take()).stage is Stage.LINED_UP:
                    write.stage = Stage.GROUPED
                    weight, count = weight + write.proposal.weight, count + 1
                    yield write

    def late(self, now: float) -> list[Write]:
        """Those outside a group that have too little time left to join one."""
        late = []
        for writes in self._unanswered.values():
            for write in writes:
                if now <= write.join_by:
                    break
                if write.stage is not Stage.GROUPED:
                    late.append(write)
        return late
