"""The clock that segments age by.

A wall clock can say 1970 at boot and jump decades a minute later, and retention must not take that
for age. The journal's clock counts the machine's uptime instead. It stands still from the last mark
before a reboot to the next start, so events may be kept for longer than asked, and never for less.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from .mark_and_fence import Mark


@dataclass(frozen=True, slots=True)
class Uptime:
    boot: bytes
    """Sixteen bytes that differ from one boot to the next."""
    seconds: Callable[[], float]

    @classmethod
    def of_this_machine(cls) -> Self:
        try:
            boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()
        except OSError:
            return cls(time.time_ns().to_bytes(16), time.monotonic)
        boot = bytes.fromhex(boot_id.replace("-", ""))
        return cls(boot, lambda: time.clock_gettime(time.CLOCK_BOOTTIME))


def resume_clock(uptime: Uptime, mark: Mark | None, at_least_s: float) -> Callable[[], float]:
    started_s = uptime.seconds()
    clock_s = mark.clock_s if mark else 0.0
    if mark and mark.boot == uptime.boot:
        clock_s += max(0.0, started_s - mark.uptime_s)
    offset_s = max(clock_s, at_least_s) - started_s
    return lambda: uptime.seconds() + offset_s
