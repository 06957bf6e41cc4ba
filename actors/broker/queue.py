"""Writes that wait for the disk, bounded in bytes and in time."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from ...model.limits import MIB
from ...transport.messages.envelope import Body
from .outbox import Caller

if TYPE_CHECKING:
    from .draft import Draft

_GROUP_BYTES = 4 * MIB
_GROUP_WRITES = 2000


class Write:
    """A request that needs the journal. It is answered exactly once."""

    is_backfill = False
    token: str | None = None
    """If it has one, a second try with the same token joins this one."""
    needs_ids = False

    def __init__(self, caller: Caller, size: int, now: float, timeout_s: float) -> None:
        self.callers = [caller]
        self.size = size
        self.deadline = now + timeout_s
        # Nearly expired writes would sink every group that they joined, long after a stall.
        self.join_by = self.deadline - timeout_s / 4
        self.lookups = 0
        """How many answers it still needs from the reader before it can be judged."""
        self.answered = False

    def join(self, draft: "Draft") -> Callable[[], Body] | Body:
        """Adds its changes to `draft`. Returns the reply, or a function that makes it after the
        group has committed. A plain reply is sent at once, so it must not depend on the group."""
        raise NotImplementedError


class WriterQueue:
    """Backfill may fill half of it, and the two kinds take turns, so neither starves the other."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._lanes: tuple[deque[Write], deque[Write]] = deque(), deque()
        self._bytes = [0, 0]
        """What each kind holds until it is answered, which includes the group in flight."""
        self.by_token: dict[str, Write] = {}

    def __bool__(self) -> bool:
        return bool(self._lanes[0] or self._lanes[1])

    @property
    def bytes(self) -> int:
        return self._bytes[0] + self._bytes[1]

    def admit(self, write: Write) -> bool:
        own = self._bytes[write.is_backfill]
        if own and self.bytes + write.size > self._max_bytes:
            return False
        if own and write.is_backfill and own + write.size > self._max_bytes // 2:
            return False
        self._bytes[write.is_backfill] += write.size
        self._lanes[write.is_backfill].append(write)
        if write.token:
            self.by_token[write.token] = write
        return True

    def release(self, write: Write) -> None:
        write.answered = True
        self._bytes[write.is_backfill] -= write.size
        if write.token:
            del self.by_token[write.token]

    def put_back(self, writes: list[Write]) -> None:
        for write in reversed(writes):
            self._lanes[write.is_backfill].appendleft(write)

    def take(self, has_ids: bool) -> Iterator[Write]:
        """The writes for one group: some of each kind, leaving those that cannot be judged yet."""
        for lane in self._lanes:
            size, passed = 0, []
            for _ in range(min(len(lane), _GROUP_WRITES)):
                write = lane.popleft()
                if write.answered:
                    continue
                if write.lookups or (write.needs_ids and not has_ids):
                    passed.append(write)
                    continue
                yield write
                size += write.size
                if size >= _GROUP_BYTES:
                    break
            if passed:
                lane.extendleft(reversed(passed))

    def take_late(self, now: float) -> list[Write]:
        """Removes the writes that have too little time left to join a group."""
        late = []
        for lane in self._lanes:
            waiting = [write for write in lane if not write.answered]
            late += [write for write in waiting if now > write.join_by]
            lane.clear()
            lane += [write for write in waiting if now <= write.join_by]
        return late
