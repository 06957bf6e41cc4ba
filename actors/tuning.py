"""What an actor asks of its runtime to be quick. Each request may be refused, or do nothing."""

import ctypes
import gc
import os
import struct
import sys
from contextlib import suppress

from ..model.limits import MIB

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_SCHED_SETATTR = {("x86_64", 8): 314, ("aarch64", 8): 274, ("armv7l", 4): 380}
_SLICE_NS = 400_000
_ALLOCATIONS_PER_COLLECTION = 20_000


def tune() -> None:
    """Call it before any thread starts, so that all inherit it."""
    # At the default of 700, loading a large state is mostly collecting, and finds nothing.
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    if sys.platform == "linux":
        _keep_freed_memory()
        _ask_for_short_slices()


def _keep_freed_memory() -> None:
    """By default glibc hands each large buffer back to the kernel, and faults the next one in."""
    _mallopt(_M_MMAP_THRESHOLD, 4 * MIB)
    _mallopt(_M_TRIM_THRESHOLD, 12 * MIB)


def keep_no_large_buffers() -> None:
    """glibc learns to keep them on its heap, where one that stays pins many that were freed."""
    if sys.platform == "linux":
        _mallopt(_M_MMAP_THRESHOLD, MIB)


def _mallopt(option: int, value: int) -> None:
    with suppress(AttributeError):
        ctypes.CDLL(None).mallopt(option, value)


def give_back_memory() -> None:
    """What was kept for the next large buffer, when none is coming."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def _ask_for_short_slices() -> None:
    """From Linux 6.12, such a thread gets a busy core sooner when it wakes, and no more of it."""
    call = _SCHED_SETATTR.get((os.uname().machine, struct.calcsize("P")))
    if call and os.sched_getscheduler(0) == os.SCHED_OTHER:
        attributes = struct.pack("=IIQiIQQQ", 48, os.SCHED_OTHER, 0, os.nice(0), 0, _SLICE_NS, 0, 0)
        ctypes.CDLL(None).syscall(call, 0, attributes, 0)
