"""The times between which a read lies."""

import time
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from typing import Literal, Self

from ..model.errors import InvalidConfigError
from ..model.event import Event
from ..model.units import parse_moment

Moment = str | float | date | timedelta
Clock = Literal["arrival", "event"]


def timestamp(name: str, moment: Moment) -> float:
    try:
        return parse_moment(moment, time.time())
    except ValueError as error:
        raise InvalidConfigError(f"{name}: {error}.") from None


def milliseconds(timestamp: float) -> int:
    return int(max(0, timestamp) * 1000)


@dataclass(frozen=True, slots=True)
class Period:
    """It includes `since`, and not `until`."""

    since: float
    until: float
    clock: Clock

    @classmethod
    def of(cls, since: Moment | None, until: Moment | None, clock: Clock) -> Self:
        if clock not in ("arrival", "event"):
            raise InvalidConfigError(f"clock: {clock!r:.80} is neither 'arrival' nor 'event'.")
        period = cls(
            float("-inf") if since is None else timestamp("since", since),
            float("inf") if until is None else timestamp("until", until),
            clock,
        )
        if period.until < period.since:
            raise InvalidConfigError(f"until: {until} is earlier than since, which is {since}.")
        return period

    def has_time_of(self, event: Event) -> bool:
        text = str(event.time).upper()
        if text[17] == "6":  # Python has no leap seconds.
            text = f"{text[:17]}59{text[19:]}"
        return self.since <= datetime.fromisoformat(text).timestamp() < self.until
