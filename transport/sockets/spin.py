"""Stays awake for a moment when the next message is likely to come at once.

Waking a sleeping core can take longer than a sync, most of all in a virtual machine, and one
publish passes through three processes. An actor spins after a kind of message only if one of the
last few of that kind was followed within a millisecond, and gives way to any other work. So an idle
node never spins, nor one that waits for a slow disk.

Nor does one on a busy machine. There a process that gives way loses the core for a whole time
slice, where one that sleeps gets it back as soon as it is woken.
"""

import os
import sys
import time
from collections.abc import Callable

_LIMIT_S = 0.001
_CHANCES = 4
"""Sleeping makes a wait longer, so giving up at the first long one would be hard to undo."""
_LOSS_SHARE, _LOSS_BURST_S = 0.02, 0.02
"""The share of its time that a process may lose by giving way, and how much of that at once."""


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class Spinner:
    def __init__(self, has_input: Callable[[], bool]) -> None:
        self._has_input = has_input
        self._most_chances = _CHANCES if _usable_cores() > 1 else 0
        self._chances: dict[type, int] = {}
        self._handled: type | None = None
        self._until = 0.0
        self._repaid_at = 0.0
        """When the time lost so far will be within its share."""

    def before_receiving(self, handled: type | None) -> None:
        """`handled` is the kind of message just dealt with, if it is one to spin after."""
        now = time.monotonic()
        self._handled, self._until = handled, now + _LIMIT_S
        if not (handled and self._chances.get(handled)):
            return
        if (self._repaid_at - now) * _LOSS_SHARE > _LOSS_BURST_S:
            return
        self._chances[handled] -= 1
        while now < self._until and not self._has_input():
            os.sched_yield()
            before, now = now, time.monotonic()
            if now - before > _LIMIT_S:
                self._repaid_at = max(self._repaid_at, now) + (now - before) / _LOSS_SHARE

    def after_receiving(self) -> None:
        if self._handled and time.monotonic() < self._until:
            self._chances[self._handled] = self._most_chances
