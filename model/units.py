"""Durations, sizes and times as people write them. Bad text is a `ValueError`."""

import math
import re
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")

_QUANTITY = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", re.IGNORECASE)
_SECONDS = {"ms": 0.001, "": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}


def parse_duration(value: object) -> float:
    """Seconds, from a number, a `timedelta`, or text such as `500ms`."""
    return _quantity(as_written(value), _SECONDS, "a duration such as 500ms, 10m or 7d")


def as_written(value: T | timedelta) -> T | float:
    """What a settings file can hold."""
    return value.total_seconds() if isinstance(value, timedelta) else value


def parse_size(value: object) -> int:
    """Bytes, from a number or from text such as `64MiB`."""
    return int(_quantity(value, _BYTES, "a size such as 64MiB or 1GB"))


def _quantity(value: object, units: dict[str, float] | dict[str, int], expected: str) -> float:
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf:
        return value
    match = _QUANTITY.fullmatch(value) if isinstance(value, str) else None
    if match and (quantity := float(match[1]) * units.get(match[2].lower(), math.inf)) < math.inf:
        return quantity
    raise ValueError(f"{value!r} is not {expected}")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"


def format_exact_size(size: int) -> str:
    """As whoever chose it would write it, such as `50 MB` or `64 MiB`."""
    unit = max(
        (unit for unit in _BYTES if unit and size % _BYTES[unit] == 0), key=_BYTES.__getitem__
    )
    return f"{size // _BYTES[unit]:,} {unit.upper().replace('I', 'i').replace('KB', 'kB')}"


def format_duration(seconds: float) -> str:
    unit = next((unit for unit in "dhms" if seconds >= _SECONDS[unit]), "ms" if seconds else "s")
    return f"{round(seconds / _SECONDS[unit], 1):g}{unit}"


def format_time(timestamp: float) -> str:
    """RFC 3339 in UTC, to the microsecond."""
    seconds, micros = divmod(int(timestamp * 1e6), 1_000_000)
    return f"{_format_second(seconds)}.{micros:06d}Z"


def to_the_second(time: str) -> str:
    """What `format_time` gave, as people read it."""
    return f"{time[:19]}Z"


@lru_cache(1)
def _format_second(seconds: int) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()[:19]


def parse_moment(value: object, now: float) -> float:
    """A timestamp, from an age such as `1h`, a date, or RFC 3339. No offset means local time."""
    if isinstance(value, datetime):
        return value.timestamp()
    value = value.isoformat() if isinstance(value, date) else value
    try:
        if isinstance(value, str) and "-" in value:
            return datetime.fromisoformat(value.upper()).timestamp()
        # Digits alone could be seconds, a year, a date or an epoch time.
        if not (isinstance(value, str) and value.isdigit()):
            return now - parse_duration(value)
    except ValueError:
        pass
    raise ValueError(f"{value!r} is not a time such as 1h, 2026-03-01 or 2026-03-01T12:00:00Z")
