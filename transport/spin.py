"""Stays awake for a moment when the next message is likely to come at once.

Waking a sleeping core can take longer than a sync, most of all in a virtual machine, and one
publish passes through three processes. Spinning starts only while messages are less than a
millisecond apart, and gives way to any other work, so an idle or lightly loaded node never does it.
"""

import os
import sys
import time

from .sockets import Socket, is_readable

_LIMIT_S = 0.001
_CHANCES = 2
"""A broker's waits alternate between the client and the disk, so one long wait proves little."""


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class Spinner:
    def __init__(self, socket: Socket) -> None:
        self._socket = socket
        self._most_chances = _CHANCES if _usable_cores() > 1 else 0
        self._chances = 0
        self._until = 0.0

    def before_receiving(self) -> None:
        self._until = time.monotonic() + _LIMIT_S
        if self._chances:
            self._chances -= 1
            while not is_readable(self._socket) and time.monotonic() < self._until:
                os.sched_yield()

    def received(self) -> None:
        if time.monotonic() < self._until:
            self._chances = self._most_chances
