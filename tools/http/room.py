"""Who holds the service's memory, and who is keeping it waiting. Free of I/O.

Invariant: what is held in a room never adds up to more than its size. Those who ask for room get
it in order, and only a holder that has stalled is ever made to give way.
"""

from collections.abc import Iterable
from itertools import takewhile
from typing import Generic, TypeVar

Client = TypeVar("Client")


class Room(Generic[Client]):
    def __init__(self, size: int, contents: str) -> None:
        self.size = self._free = size
        self.contents = contents
        self._held: dict[Client, int] = {}
        self._queue: dict[Client, int] = {}

    def holds(self, client: Client, size: int) -> bool:
        return self._held.get(client, 0) >= min(size, self.size)

    def ask(self, client: Client, size: int) -> list[Client]:
        """Returns those who are let in. More than the whole room is let in alone.

        What the client held is given up first, so no two clients can wait for each other.
        """
        admitted = self.release(client)
        self._queue[client] = min(size, self.size)
        return admitted + self._admit()

    def release(self, client: Client) -> list[Client]:
        """Gives up the client's room, or its place in the queue. Returns those who are let in."""
        self._free += self._held.pop(client, 0)
        self._queue.pop(client, None)
        return self._admit()

    def in_the_way(self, stalled: Iterable[Client]) -> list[Client]:
        """The first of `stalled` that must go, if all who wait are to be let in."""
        lacking, clients = sum(self._queue.values()) - self._free, []
        for client in stalled:
            if lacking > 0 and client in self._held:
                lacking -= self._held[client]
                clients.append(client)
        return clients

    def _admit(self) -> list[Client]:
        admitted = []
        for client, size in self._queue.items():
            if size > self._free:
                break
            self._free -= size
            admitted.append(client)
        for client in admitted:
            self._held[client] = self._queue.pop(client)
        return admitted


class Stalls(Generic[Client]):
    """The clients whose turn it is to send or to read, and since when.

    A long wait between two looks counts as a short one: the service was busy then, and could not
    have served a client that was ready.
    """

    def __init__(self, longest_step_s: float) -> None:
        self._since: dict[Client, float] = {}
        self._longest_step_s = longest_step_s
        self._looked_at = self._counted_s = 0.0

    def begin(self, client: Client, now: float) -> None:
        self.end(client)
        self._since[client] = self._count(now)

    def end(self, client: Client) -> None:
        self._since.pop(client, None)

    def longer_than(self, seconds: float, now: float) -> list[Client]:
        """The longest first."""
        self._counted_s, self._looked_at = self._count(now), now
        began_by = self._counted_s - seconds
        return list(takewhile(lambda client: self._since[client] < began_by, self._since))

    def _count(self, now: float) -> float:
        return self._counted_s + min(now - self._looked_at, self._longest_step_s)
