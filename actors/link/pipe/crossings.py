"""The memory that pipes hold: pages that wait to leave, and whatever has arrived in part.

A page is known by its digest. What has arrived of one outlives its connection, and if the peer
makes the same page again, only the rest crosses.
"""

from collections import deque
from dataclasses import dataclass, field
from hashlib import sha256
from weakref import WeakValueDictionary, finalize

from msgspec.structs import replace

from ....model.limits import MAX_MESSAGE_BYTES
from ....model.policies import Priority
from ....transport.messages.peer import Crossing
from ..quota import Quota
from .pipe import Piece

_MOST_ANNOUNCED = 8


def digest_of(page: bytes | bytearray) -> bytes:
    return sha256(page).digest()[:12]


class _Page(bytearray):
    """Unlike bytes, it can be referred to weakly."""


class Departures:
    """A page that many peers ask for, such as a new firmware, is held once."""

    def __init__(self) -> None:
        self._quota = Quota("pages that wait to cross")
        self._pages = WeakValueDictionary[bytes, _Page]()

    def hold(self, key: str, page: bytes) -> tuple[bytes, memoryview]:
        """Its digest, and a view that holds its room. Raises `NodeUnavailableError`."""
        held = self._pages.get(digest := digest_of(page))
        if held is None:
            if not self._quota.has_room(key, len(page)):
                raise self._quota.refusal(key, len(page))
            self._quota.take(key, len(page))
            held = self._pages[digest] = _Page(page)
            finalize(held, self._quota.give_back, key, len(page))
        return digest, memoryview(held)


@dataclass(slots=True, eq=False)
class _Arrival:
    key: str
    priority: Priority
    id: int = 0
    crossing: Crossing | None = None
    """None for a message."""
    data: bytearray = field(default_factory=bytearray)


class Arrivals:
    """Methods raise `ValueError` for what no node would send, and `NodeUnavailableError`."""

    def __init__(self) -> None:
        self._quota = Quota("messages that are still arriving")
        self._open: dict[int, dict[tuple[Priority, bool], deque[_Arrival]]] = {}
        """For each connection and lane: a message, and the pages that were announced."""
        self._latest: dict[tuple[str, Priority], _Arrival] = {}
        """For each peer and lane: the page that last grew, until it is whole."""
        self._orphans: dict[_Arrival, None] = {}
        """Those of them whose connection has ended, oldest first."""

    def begun(self, key: str, priority: Priority) -> Crossing | None:
        """What a connection that has ended had brought of a page."""
        arrival = self._latest.get((key, priority))
        if arrival is None or arrival.crossing is None or arrival not in self._orphans:
            return None
        return replace(arrival.crossing, skipped=len(arrival.data))

    def announce(
        self, connection: int, key: str, priority: Priority, id: int, crossing: Crossing
    ) -> None:
        queue, before = self._queue(connection, priority, True), self._latest.get((key, priority))
        if len(queue) >= _MOST_ANNOUNCED:
            raise ValueError("it announces pages that were not asked for")
        queue.append(arrival := _Arrival(key, priority, id, crossing))
        if before and before.crossing and before.crossing.digest == crossing.digest:
            begun = before.data[: crossing.skipped]
            self._drop_orphan(before)
            self._grow(arrival, begun)

    def add(self, connection: int, key: str, piece: Piece) -> tuple[int, bytes | None] | None:
        """With a last piece, an id and all the data. That is None for a page with a wrong digest,
        as when its first parts had to make room."""
        queue = self._queue(connection, piece.priority, piece.is_part)
        if not queue:
            if piece.is_part:
                raise ValueError("it sends parts of no page")
            if piece.is_last:
                return 0, piece.data
            queue.append(_Arrival(key, piece.priority))
        self._grow(arrival := queue[0], piece.data)
        if not piece.is_last:
            return None
        self._release(queue.popleft())
        is_good = arrival.crossing is None or arrival.crossing.digest == digest_of(arrival.data)
        return arrival.id, bytes(arrival.data) if is_good else None

    def closed(self, connection: int) -> None:
        for queue in self._open.pop(connection, {}).values():
            for arrival in queue:
                if self._latest.get((arrival.key, arrival.priority)) is arrival:
                    self._orphans[arrival] = None
                else:
                    self._release(arrival)

    def _queue(self, connection: int, priority: Priority, is_part: bool) -> deque[_Arrival]:
        return self._open.setdefault(connection, {}).setdefault((priority, is_part), deque())

    def _grow(self, arrival: _Arrival, data: bytes | bytearray) -> None:
        key, size = arrival.key, len(data)
        if len(arrival.data) + size > MAX_MESSAGE_BYTES:
            raise ValueError("a message is larger than the protocol allows")
        if arrival.crossing and data:
            self._drop_orphan(self._latest.get((key, arrival.priority)))
            self._latest[key, arrival.priority] = arrival
        if not self._quota.has_room(key, size):
            for orphan in list(self._orphans):
                if self._quota.is_in_the_way(orphan.key, key, size):
                    self._drop_orphan(orphan)
            if not self._quota.has_room(key, size):
                raise self._quota.refusal(key, size)
        self._quota.take(key, size)
        arrival.data += data

    def _drop_orphan(self, arrival: _Arrival | None) -> None:
        if arrival and arrival in self._orphans:
            del self._orphans[arrival]
            self._release(arrival)

    def _release(self, arrival: _Arrival) -> None:
        self._quota.give_back(arrival.key, len(arrival.data))
        if self._latest.get((arrival.key, arrival.priority)) is arrival:
            del self._latest[arrival.key, arrival.priority]
