"""When an event is no longer worth acting on: the CloudEvents extension `expirytime`."""

from contextlib import suppress
from datetime import datetime

from .event import Event, Extensions
from .units import format_time

EXPIRY = "expirytime"
_LONGEST_S = 100 * 365 * 86_400


def expiring(extensions: Extensions | None, ttl_s: float, now: float) -> Extensions:
    return {**(extensions or {}), EXPIRY: format_time(now + min(ttl_s, _LONGEST_S))}


def expires_at(event: Event) -> float | None:
    """An `expirytime` that is no time counts as none."""
    if isinstance(expiry := event.extensions.get(EXPIRY), str):
        with suppress(ValueError, OverflowError):
            return datetime.fromisoformat(expiry.upper()).timestamp()
    return None


def has_expired(event: Event, now: float) -> bool:
    return (expiry := expires_at(event)) is not None and expiry <= now
