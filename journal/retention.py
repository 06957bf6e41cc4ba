"""When to roll, and which segments to remove."""

from collections.abc import Sequence
from itertools import takewhile

from ..model.settings import Settings
from .tail.segment import Header

_SEGMENTS_PER_CAP = 4


def should_roll(settings: Settings, size: int, age_s: float) -> bool:
    """For a segment that is not empty. Only whole segments go, so retention shortens them."""
    if size >= settings.segment_size or age_s >= settings.segment_age:
        return True
    if settings.retention_size and size * _SEGMENTS_PER_CAP >= settings.retention_size:
        return True
    return settings.retention_age is not None and age_s >= settings.retention_age


def count_expired(settings: Settings, headers: Sequence[Header], size: int, now_s: float) -> int:
    """How many of the oldest segments should go. `size` is the newest's, which always stays."""
    # Each header describes the segment before it, which was closed when this one was opened.
    total = size + sum(header.previous_size for header in headers[1:])
    for count, following in enumerate(headers[1:]):
        too_big = settings.retention_size is not None and total > settings.retention_size
        age_s = now_s - following.opened_s
        if not too_big and (settings.retention_age is None or age_s < settings.retention_age):
            return count
        total -= following.previous_size
    return len(headers) - 1


def count_before(headers: Sequence[Header], before_ms: int) -> int:
    """How many of the oldest segments hold only events that arrived before `before_ms`."""
    return len(list(takewhile(lambda header: header.previous_arrival_ms < before_ms, headers[1:])))
