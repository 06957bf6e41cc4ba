"""Which of the connections that others made to this node may stay.

ZeroMQ accepts every connection, and shows whose it is only with its first message. Until then it
*stands*, and is the first to go when descriptors run short, the oldest first. A listed key speaks
at once, and is given a *seat* before a crowd can push it out.
"""

from collections import Counter
from dataclasses import dataclass

from ....model.errors import NodeUnavailableError

KEY_SEATS = 1024
NODE_SEATS = 4096
MAX_STANDING = 1024
QUIET_S = 60.0
"""No poll waits this long, and a client does not use a connection again after half of it."""

_LEAST_STANDING = 16
_FULL_FOR_S = 10.0


@dataclass(frozen=True, slots=True)
class _Seat:
    key: str
    heard_at: float


class Seats:
    def __init__(self, descriptors: int) -> None:
        self.descriptors = descriptors
        """How many connections can be open at once."""
        self._standing: dict[int, float] = {}
        """Since when, oldest first."""
        self._seats: dict[int, _Seat] = {}
        """Quietest first."""
        self._by_key: Counter[str] = Counter()
        self._unseated: list[int] = []
        self._crowded_at = self._full_at = float("-inf")

    @property
    def _node_seats(self) -> int:
        return min(NODE_SEATS, self.descriptors - _LEAST_STANDING)

    @property
    def _key_seats(self) -> int:
        return min(KEY_SEATS, self._node_seats * 31 // 32)

    def stand(self, connection: int, now: float) -> None:
        self.leave(connection)
        self._standing[connection] = now

    def leave(self, connection: int) -> None:
        self._standing.pop(connection, None)
        if seat := self._seats.pop(connection, None):
            self._by_key[seat.key] -= 1

    def heard(self, connection: int, now: float) -> None:
        if seat := self._seats.pop(connection, None):
            self._seats[connection] = _Seat(seat.key, now)

    def seat(self, connection: int, key: str, now: float) -> None:
        """Raises `NodeUnavailableError` if there is none for a connection that stands."""
        if connection not in self._standing:
            return
        if self._by_key[key] >= self._key_seats:
            if not self._unseat_quiet(key, now):
                raise NodeUnavailableError(
                    f"this key is at its limit of {self._key_seats:,} connections. Try again."
                )
        elif len(self._seats) >= self._node_seats and not self._unseat_quiet(None, now):
            self._full_at = now
            raise NodeUnavailableError(f"{self._describe_full()}. Try again.")
        del self._standing[connection]
        self._seats[connection] = _Seat(key, now)
        self._by_key[key] += 1

    def _unseat_quiet(self, key: str | None, now: float) -> bool:
        """So the connections of a machine that vanished do not lock it out when it returns."""
        for connection, seat in self._seats.items():
            if now - seat.heard_at < QUIET_S:
                break
            if key in (None, seat.key):
                self.leave(connection)
                self._unseated.append(connection)
                return True
        return False

    def evict(self, now: float) -> list[int]:
        """The connections to end now."""
        evicted, self._unseated = self._unseated, []
        room = max(min(MAX_STANDING, self.descriptors - len(self._seats)), _LEAST_STANDING)
        while self._standing:
            connection, since = next(iter(self._standing.items()))
            if len(self._standing) > room:
                self._crowded_at = now
            elif now - since < QUIET_S:
                break
            del self._standing[connection]
            evicted.append(connection)
        return evicted

    def problems(self, now: float) -> list[str]:
        problems = []
        if next(iter(self._standing.values()), float("inf")) <= self._crowded_at:
            problems.append(
                "connections that send nothing are crowding the port, so the oldest are being "
                "closed. Let only your own machines reach it"
            )
        if now - self._full_at < _FULL_FOR_S:
            remedy = ". Raise its `ulimit -n`" if self._node_seats < NODE_SEATS else ""
            problems.append(self._describe_full() + remedy)
        return problems

    def _describe_full(self) -> str:
        return f"the node is at its limit of {self._node_seats:,} connections"
