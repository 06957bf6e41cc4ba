"""Messages of which only a part has arrived.

Nothing says how large a message will be, so room can run out halfway. Those that are stuck give way
first, and then the youngest: the oldest always finishes, however many retry. A refused message is
read to its end and thrown away, so that its connection stays usable.
"""

import re
from dataclasses import dataclass, field

import msgspec

from ....model.errors import TidelogError, TooLargeError
from ....model.units import format_size
from ....transport.sockets import fragments
from ..quota import STUCK_S, Quota

_NUMBER = rb"[\x00-\x7f]|\xcc.|\xcd.{2}|\xce.{4}|\xcf.{8}"
_HEAD = re.compile(rb".[\x93-\x9f](?:%b)(%b)[\x91-\x9f](%b)" % ((_NUMBER,) * 3), re.DOTALL)


def peek(first: bytes) -> tuple[int, int | None]:
    """The id and the tag in a message's first fragment. No decoder reads half a message."""
    if head := _HEAD.match(first):
        return msgspec.msgpack.decode(head[1]), msgspec.msgpack.decode(head[2])
    return 0, None


@dataclass(frozen=True, slots=True)
class Refused:
    id: int
    error: TidelogError


@dataclass(slots=True)
class _Partial:
    key: str
    id: int
    limit: int
    moved_at: float = 0.0
    size: int = 0
    joiner: fragments.Joiner = field(default_factory=fragments.Joiner)


class Inflow:
    def __init__(self) -> None:
        self._quota = Quota("messages that are still arriving")
        self._partials: dict[int, _Partial] = {}
        """Oldest first."""
        self._refused: dict[int, Refused] = {}

    def is_midway(self, connection: int) -> bool:
        return connection in self._partials or connection in self._refused

    def begin(self, connection: int, key: str, id: int, limit: int) -> None:
        self._partials[connection] = _Partial(key, id, limit)

    def refuse(self, connection: int, id: int, error: TidelogError) -> None:
        self.forget(connection)
        self._refused[connection] = Refused(id, error)

    def forget(self, connection: int) -> None:
        self._refused.pop(connection, None)
        if partial := self._partials.pop(connection, None):
            self._quota.give_back(partial.key, partial.size)

    def add(self, connection: int, fragment: bytes, now: float) -> bytes | Refused | None:
        """Call `begin` or `refuse` before a first fragment. Returns None until the last."""
        is_last, size = fragments.is_last(fragment), len(fragment[1:])
        if partial := self._partials.get(connection):
            partial.moved_at = now
            if partial.size + size > partial.limit:
                error = TooLargeError(
                    f"the limit for this message is {format_size(partial.limit)}."
                )
                self.refuse(connection, partial.id, error)
            elif is_last or self._make_room(connection, partial.key, size, now):
                partial.size += size
                self._quota.take(partial.key, size)
                if (message := partial.joiner.add(fragment)) is not None:
                    self.forget(connection)
                return message
        return self._refused.pop(connection) if is_last else None

    def _make_room(self, connection: int, key: str, size: int, now: float) -> bool:
        if self._quota.has_room(key, size):
            return True
        error = self._quota.refusal(key, size)
        youngest_first = reversed(self._partials.items())
        for other, partial in sorted(youngest_first, key=lambda p: now - p[1].moved_at < STUCK_S):
            if self._quota.is_in_the_way(partial.key, key, size):
                self.refuse(other, partial.id, error)
                if other == connection:
                    return False
        return True
