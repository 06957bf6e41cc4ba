"""Bytes that the link holds on behalf of others, bounded for each key and in all."""

from collections import Counter

from ...model.errors import NodeUnavailableError
from ...model.limits import MAX_MESSAGE_BYTES, MIB
from ...model.units import format_size

KEY_BYTES = MAX_MESSAGE_BYTES + 16 * MIB
NODE_BYTES = 256 * MIB
"""Two keys that hold all that they may still leave room for the others."""

STUCK_S = 5.0
"""A message that has not moved for this long gives way to one that needs its room."""


class Quota:
    def __init__(self, what: str) -> None:
        """`what` names the bytes in a refusal."""
        self._what = what
        self._by_key: Counter[str] = Counter()
        self._total = 0

    def has_room(self, key: str, size: int) -> bool:
        return self._total + size <= NODE_BYTES and not self._is_over(key, size)

    def is_in_the_way(self, holder: str, key: str, size: int) -> bool:
        """Whether `key` lacks room for `size` more, and bytes of `holder` are among the cause."""
        return holder == key if self._is_over(key, size) else not self.has_room(key, size)

    def refusal(self, key: str, size: int) -> NodeUnavailableError:
        is_over = self._is_over(key, size)
        who, limit = ("this key", KEY_BYTES) if is_over else ("the node", NODE_BYTES)
        return NodeUnavailableError(
            f"{who} is at its limit of {format_size(limit)} of {self._what}. Try again."
        )

    def take(self, key: str, size: int) -> None:
        self._by_key[key] += size
        self._total += size

    def give_back(self, key: str, size: int) -> None:
        self.take(key, -size)

    def _is_over(self, key: str, size: int) -> bool:
        return self._by_key[key] + size > KEY_BYTES
