"""Times as exports spell them, turned into RFC 3339. A doubtful one is a `ValueError`."""

import re
from contextlib import suppress
from datetime import UTC, datetime, time, tzinfo
from decimal import Decimal
from functools import lru_cache

from ...model.limits import MAX_ATTRIBUTE_LENGTH
from ..common.terminal import say

_RFC_3339 = re.compile(r"(\d{4}-\d\d-\d\dT\d\d:\d\d):[0-6]\d(\.\d+)?(Z|[+-]\d\d:\d\d)", re.ASCII)
_COMPACT = re.compile(r"((?:19|20)\d\d)(\d\d)(\d\d)(?:t?(\d\d)(\d\d)(\d\d(?:[.z+-].*)?))?")
# `datetime` would round a fraction and respell an offset, so the clock is taken as it is written.
_CLOCK = re.compile(
    r"(?:t|:|\b)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<part>\d+))?)?"
    r"\s*(?:(?P<half>[ap])\.?m\b\.?)?\s*(?P<utc>z|utc|gmt)?"
    r"\s*(?:(?P<sign>[+-])(?P<hours>\d\d?):?(?P<minutes>\d\d)?\b)?|$",
    re.ASCII,
)
_DECORATION = re.compile(
    r"\b(mon|tues?|wed(nes)?|thu(rs)?|fri|sat(ur)?|sun)(day)?\b|\b(at|of)\b"
    r"|(?<=\d)(st|nd|rd|th)\b|(?<=sep)t\b"
)
_ZONE_NAME = re.compile(r"\b(?!oct)(?:utc|[a-z]{2,3}t)\b")
_DAY_FIRST, _MONTH_FIRST = "%d %m %Y", "%m %d %Y"
_NUMBERED_MONTHS = "%Y %m %d", _DAY_FIRST, _MONTH_FIRST
_NAMED_MONTHS = "%Y %b %d", "%Y %B %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y"


class _AmbiguousError(ValueError):
    pass


class TimeParser:
    """For one file: a date such as 25/12/2026 settles the order of day and month from there on."""

    def __init__(self, day_first: bool | None = None, zone: tzinfo | None = None) -> None:
        self._given = self._order = {True: _DAY_FIRST, False: _MONTH_FIRST, None: None}[day_first]
        self._zone = zone

    def parse(self, text: str) -> str:
        try:
            return self._parse(text)
        except _AmbiguousError as error:
            problem = f"is ambiguous: {error}"
        except (ValueError, OverflowError):
            problem = "is not a date or an epoch number. Write it like 2026-03-01T12:00:00Z"
        raise ValueError(f"time {text!r:.60} {problem}.")

    def _parse(self, text: str) -> str:
        if len(text) > MAX_ATTRIBUTE_LENGTH:
            raise ValueError(text)
        if match := _RFC_3339.fullmatch(text):
            datetime.fromisoformat(match[1] + match[3])
            return text
        text = " ".join(text.lower().split())
        if match := _COMPACT.fullmatch(text):
            text = "{}-{}-{} {}:{}:{}".format(*match.groups("00"))
        elif re.fullmatch(r"\d+(\.\d+)?(e\+?\d\d?)?", text, re.ASCII):
            return _from_epoch(text)
        # After an offset, brackets hold its name. Otherwise they may hold the zone itself.
        text = re.sub(r"\(.*\)" if next(_CLOCK.finditer(text))["sign"] else "[()]", " ", text)
        clock = next(_CLOCK.finditer(text))
        hour, minute, second = (int(clock[unit] or 0) for unit in ("hour", "minute", "second"))
        if clock["half"]:
            hour = datetime.strptime(f"{hour or 12} {clock['half']}m", "%I %p").hour
        rest = _DECORATION.sub(" ", f"{text[: clock.start()]} {text[clock.end() :]}")
        moment = datetime.combine(self._date(_ZONE_NAME.sub(" ", rest)), time(hour, minute, second))
        local = moment.isoformat() + (f".{clock['part']}" if clock["part"] else "")
        if clock["sign"]:
            offset = time(int(clock["hours"]), int(clock["minutes"] or 0))
            return f"{local}{clock['sign']}{offset:%H:%M}"
        name = "".join(_ZONE_NAME.findall(rest)).upper()
        return local + ("Z" if clock["utc"] or name == "UTC" else self._offset(moment, name))

    def _date(self, text: str) -> datetime:
        if not re.search(r"\d{4}", text) and len(re.findall(r"\w+", text)) == 3:
            raise _AmbiguousError("its year does not have four digits. Write them all")
        dates = _readings(" ".join(re.findall(r"\d+|[^\W\d]+", text)))
        # Wherever dates are written with dots, the day comes first.
        order = self._given or (_DAY_FIRST if re.search(r"\d\. ?\d+\.", text) else self._order)
        if not dates:
            raise ValueError(text)
        if order in dates:
            return dates[order]
        if len({*dates.values()}) > 1:
            raise _AmbiguousError("either may come first. Give --day-first or --month-first")
        if len(dates) == 1 and dates.keys() <= {_DAY_FIRST, _MONTH_FIRST}:
            if order:
                raise _AmbiguousError("its day and month are the other way round. See --day-first")
            (self._order,) = dates
        return next(iter(dates.values()))

    def _offset(self, moment: datetime, name: str) -> str:
        if not (self._zone or name):
            say("times with no offset are taken as UTC. If they are not, give --timezone.")
            self._zone = UTC
        folds = (moment.replace(tzinfo=self._zone, fold=fold) for fold in (0, 1))
        offsets = {fold.isoformat()[19:] for fold in folds if name in ("", fold.tzname())}
        if not offsets:
            raise _AmbiguousError(f"give the --timezone that {name} stands for")
        if len(offsets) > 1:
            raise _AmbiguousError(
                "the clocks changed then. Add an offset, or give it as --timezone"
            )
        return offsets.pop().replace("+00:00", "Z")


@lru_cache(1024)
def _readings(words: str) -> dict[str, datetime]:
    dates = {}
    for form in _NAMED_MONTHS if re.search("[a-z]", words) else _NUMBERED_MONTHS:
        with suppress(ValueError):
            dates[form] = datetime.strptime(words, form)
    return dates


def _from_epoch(text: str) -> str:
    if re.fullmatch(r"(19|20)\d\d[01]\d[0-3]\d[0-2]\d[0-5]\d", text):
        raise _AmbiguousError("it may be a date or epoch milliseconds. Add its seconds")
    for places in (0, 3, 6, 9):
        whole, _, part = f"{Decimal(text).scaleb(-places):f}".partition(".")
        # From 1973 to 2286, a number's size tells seconds from milli-, micro- and nanoseconds.
        if 10**8 <= int(whole) < 10**10 or not Decimal(text):
            moment = datetime.fromtimestamp(int(whole), UTC)
            return f"{moment:%Y-%m-%dT%H:%M:%S}.{part}".rstrip("0").rstrip(".") + "Z"
    raise _AmbiguousError("its size does not tell its unit. Write it like 2026-03-01T12:00:00Z")
