"""Stays awake for a moment when the next message is likely to come at once.

Waking a sleeping core can take longer than a sync, most of all in a virtual machine, and one
publish passes through three processes. An actor spins after a kind of message only if one of the
last few of that kind was followed within a millisecond, and gives way to any other work. So an idle
node never spins, nor one that waits for a slow disk.
"""

import os
import sys
import time

from .zeromq import Socket, is_readable

_LIMIT_S = 0.001
_CHANCES = 4
"""Sleeping makes a wait longer, so giving up at the first long one would be hard to undo."""


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class Spinner:
    def __init__(self, socket: Socket) -> None:
        self._socket = socket
        self._most_chances = _CHANCES if _usable_cores() > 1 else 0
        self._chances: dict[type, int] = {}
        self._handled: type | None = None
        self._until = 0.0

    def before_receiving(self, handled: type | None) -> None:
        """`handled` is the kind of message just dealt with, if it is one to spin after."""
        self._handled, self._until = handled, time.monotonic() + _LIMIT_S
        if handled and self._chances.get(handled):
            self._chances[handled] -= 1
            while not is_readable(self._socket) and time.monotonic() < self._until:
                os.sched_yield()

    def after_receiving(self) -> None:
        if self._handled and time.monotonic() < self._until:
            self._chances[self._handled] = self._most_chances
