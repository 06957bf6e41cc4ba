"""Stays awake for a moment when the next message is likely to come at once.

Waking a sleeping core can take longer than a sync, most of all in a virtual machine, and one
publish passes through three processes. An actor spins after a kind of message only if that kind has
lately been followed within a millisecond nine times in ten, and gives way to any other work.

So an idle node never spins, nor one that waits for a slow disk. Nor does one on a busy machine,
where a process that spins uses up its turn, and one that sleeps gets the core back when woken.
"""

import os
import sys
import time
from collections.abc import Callable

_LIMIT_S = 0.001
_MISS, _MOST_CREDIT = 9, 100
"""A hit earns one credit."""


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class Spinner:
    def __init__(self, has_input: Callable[[], bool]) -> None:
        self._has_input = has_input
        self._most_credit = _MOST_CREDIT if _usable_cores() > 1 else 0
        self._credit: dict[type, int] = {}
        self._handled: type | None = None
        self._until = 0.0

    def before_receiving(self, handled: type | None) -> None:
        """`handled` is the kind of message just dealt with, if it is one to spin after."""
        self._handled, self._until = handled, time.monotonic() + _LIMIT_S
        if handled and self._credit.get(handled, 0) > _MISS:
            while not self._has_input() and time.monotonic() < self._until:
                os.sched_yield()

    def after_receiving(self) -> None:
        if kind := self._handled:
            change = 1 if time.monotonic() < self._until else -_MISS
            self._credit[kind] = max(0, min(self._credit.get(kind, 0) + change, self._most_credit))
