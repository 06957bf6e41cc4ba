"""When to roll, and which files to remove."""

from collections.abc import Sequence
from itertools import takewhile

from ...model.files import Sealed
from ...model.limits import MAX_TAIL_ENTRIES
from ...model.settings import Settings

_FILES_PER_CAP = 4


def largest_segment(settings: Settings) -> int:
    """Only whole files go, so retention makes them smaller, and shorter."""
    cap = settings.retention_size
    return min(settings.segment_size, -(-cap // _FILES_PER_CAP)) if cap else settings.segment_size


def longest_segment_s(settings: Settings) -> float:
    return min(settings.segment_age, settings.retention_age or settings.segment_age)


def should_roll(settings: Settings, size: int, entries: int, age_s: float) -> bool:
    """For a segment that is not empty. Bookkeeping alone does not make one old."""
    if size >= largest_segment(settings) or entries >= MAX_TAIL_ENTRIES:
        return True
    return entries > 0 and age_s >= longest_segment_s(settings)


def count_expired(settings: Settings, files: Sequence[Sealed], total: int, now_s: float) -> int:
    """How many of the oldest files should go. `total` is their size and the tail's."""
    for count, file in enumerate(files):
        too_big = settings.retention_size is not None and total > settings.retention_size
        age_s = now_s - file.closed_s
        if not too_big and (settings.retention_age is None or age_s < settings.retention_age):
            return count
        total -= file.size
    return len(files)


def count_before(files: Sequence[Sealed], before_ms: int) -> int:
    """How many of the oldest files hold only events that arrived before `before_ms`."""
    return len(list(takewhile(lambda file: file.arrival_ms < before_ms, files)))
