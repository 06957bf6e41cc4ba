"""Messages that wait for the other end of a connection to read them.

ZeroMQ bounds a queue in frames and for one connection, and cannot tell how full it is. So its
queues are kept short, and the rest waits here, where it counts against a key.

Invariant: a connection's fragments leave in order, and none is left out unless all after it are.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile

from ....model.limits import MIB
from ....transport.sockets.fragments import FIRST_BYTES, fragment_at
from ..quota import STUCK_S, Quota

_SPARE_BYTES = 8 * MIB
"""Pages leave this much for the messages that cannot be asked for again."""
_OVERHEAD_BYTES = 64
_FRAGMENTS_PER_TURN = 64
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.001, 0.25


@dataclass(slots=True)
class _Queue:
    key: str
    moved_at: float
    retry_at: float = 0.0
    messages: deque[tuple[bytes, bool]] = field(default_factory=deque)
    """With each, whether it is a pipe's frame, which goes as it is."""
    sent: int = 0
    """Bytes of the first message."""


class Outflow:
    def __init__(self, put: Callable[[int, bytes], bool], on_stuck: Callable[[int], None]) -> None:
        """`put` offers a fragment to a connection's socket. `on_stuck` is told of a connection
        whose messages were dropped, and must send no more on it."""
        self._put, self._on_stuck = put, on_stuck
        self._quota = Quota("replies that wait to be read")
        self._queues: dict[int, _Queue] = {}
        """The one that has been still for longest comes first."""
        self.wake_at = float("inf")

    def add(
        self,
        connection: int,
        key: str,
        message: bytes,
        is_page: bool,
        now: float,
        is_frame: bool = False,
    ) -> None:
        """Raises `NodeUnavailableError` if there is no room, and then sends none of it."""
        is_next = connection not in self._queues and (is_frame or len(message) <= FIRST_BYTES)
        if is_next and self._put(connection, message if is_frame else fragment_at(message, 0)):
            return
        size = len(message) + _OVERHEAD_BYTES
        self._make_room(connection, key, size + _SPARE_BYTES * is_page, now)
        self._quota.take(key, size)
        self._queues.setdefault(connection, _Queue(key, now)).messages.append((message, is_frame))
        self.wake_at = now

    def _make_room(self, connection: int, key: str, size: int, now: float) -> None:
        if self._quota.has_room(key, size):
            return
        stuck = takewhile(lambda item: now - item[1].moved_at >= STUCK_S, self._queues.items())
        for other, queue in list(stuck):
            if other != connection and self._quota.is_in_the_way(queue.key, key, size):
                self.forget(other)
                self._on_stuck(other)
        if not self._quota.has_room(key, size):
            raise self._quota.refusal(key, size)

    def forget(self, connection: int) -> None:
        if queue := self._queues.pop(connection, None):
            self._quota.give_back(
                queue.key, sum(len(m) + _OVERHEAD_BYTES for m, _ in queue.messages)
            )

    def flush(self, now: float) -> list[int]:
        """Returns the connections that moved."""
        if now < self.wake_at:
            return []
        due = [item for item in self._queues.items() if now >= item[1].retry_at]
        moved = [connection for connection, queue in due if self._move(connection, queue, now)]
        self.wake_at = min((q.retry_at for q in self._queues.values()), default=float("inf"))
        return moved

    def _move(self, connection: int, queue: _Queue, now: float) -> bool:
        count = 0
        while queue.messages and count < _FRAGMENTS_PER_TURN:
            message, is_frame = queue.messages[0]
            fragment = message if is_frame else fragment_at(message, queue.sent)
            if not self._put(connection, fragment):
                break
            count, queue.sent = count + 1, queue.sent + len(fragment) - 1
            if is_frame or queue.sent >= len(message):
                queue.sent = 0
                queue.messages.popleft()
                self._quota.give_back(queue.key, len(message) + _OVERHEAD_BYTES)
        if count:
            queue.moved_at = now
            del self._queues[connection]
            if queue.messages:
                self._queues[connection] = queue
        # A listening socket cannot be polled for room on one connection.
        pause_s = min(max((now - queue.moved_at) / 4, _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S)
        queue.retry_at = now if count == _FRAGMENTS_PER_TURN else now + pause_s
        return count > 0
