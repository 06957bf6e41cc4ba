"""Finds whom a channel may concern, without looking at those whom it does not."""

from collections import Counter
from collections.abc import Iterable
from typing import Generic, TypeVar

T = TypeVar("T")


class Routes(Generic[T]):
    def __init__(self) -> None:
        self._by_start: dict[str, dict[T, None]] = {}
        """By all that stands before a pattern's first `*`, or by a whole name and a space."""
        self._lengths = Counter[int]()

    def add(self, item: T, patterns: Iterable[str]) -> None:
        for start in _starts(patterns):
            self._by_start.setdefault(start, {})[item] = None
            self._lengths[len(start)] += 1

    def remove(self, item: T, patterns: Iterable[str]) -> None:
        for start in _starts(patterns):
            del self._by_start[start][item]
            if not self._by_start[start]:
                del self._by_start[start]
            self._lengths -= Counter([len(start)])

    def near(self, channel: str) -> dict[T, None]:
        """All that have a matching pattern, and maybe others, in a fixed order."""
        found: dict[T, None] = {}
        name = channel + " "
        for length in self._lengths:
            found |= self._by_start.get(name[:length], {})
        return found


def _starts(patterns: Iterable[str]) -> dict[str, None]:
    return dict.fromkeys((pattern + " ").partition("*")[0] for pattern in patterns)
