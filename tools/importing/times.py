"""Times as exports spell them, turned into RFC 3339. A doubtful one is a `ValueError`."""

import re
from datetime import UTC, date, datetime, time
from decimal import Decimal

from ...model.limits import MAX_ATTRIBUTE_LENGTH

_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {
    name[:length]: number for number, name in enumerate(_MONTHS.split(), 1) for length in (3, 4, 9)
}
_RFC_3339 = re.compile(r"(\d{4}-\d\d-\d\d)T(\d\d:\d\d):[0-6]\d(\.\d+)?(Z|[+-]\d\d:\d\d)", re.ASCII)
_COMPACT = re.compile(r"((?:19|20)\d\d)(\d\d)(\d\d)(?:t?(\d\d)(\d\d)(\d\d)(\.\d+)?(z|[+-]\d{4})?)?")
_COMPACT_MINUTE = re.compile(r"(19|20)\d\d[01]\d[0-3]\d[0-2]\d[0-5]\d")
_NUMBER = re.compile(r"\d+(\.\d+)?(e\+?\d\d?)?", re.ASCII)
_CLOCK = re.compile(
    r"(?:t|:|\b)(?P<hour>\d\d?):(?P<minute>\d\d)"
    r"(?::(?P<second>\d\d)(?:[.,](?P<part>\d+))?)?"
    r"\s*(?:(?P<half>[ap])\.?m\b\.?)?"
    r"\s*(?:z|utc|gmt)?\s*(?:(?P<sign>[+-])(?P<hours>\d\d?):?(?P<minutes>\d\d)?\b)?",
    re.ASCII,
)
_DECORATION = re.compile(
    r"\b(mon|tues?|wed(nes)?|thu(rs)?|fri|sat(ur)?|sun)(day)?\b|\b(at|of|utc)\b"
    r"|(?<=\d)(st|nd|rd|th)\b"
)
_REMARK = re.compile(r"\(.*\)")
_DOTTED = re.compile(r"\d\. ?\d+\.")
# From 1973 to 2286, a number's size tells seconds from milli-, micro- and nanoseconds.
_EPOCH_SECONDS = range(10**8, 10**10)


class _AmbiguousError(ValueError):
    pass


class TimeParser:
    """For one file: a date such as 25/12/2026 settles the order of day and month from there on."""

    def __init__(self) -> None:
        self._is_day_first: bool | None = None

    def parse(self, text: str) -> str:
        try:
            return self._parse(text.strip())
        except _AmbiguousError as error:
            problem = f"is ambiguous: {error}"
        except (ValueError, KeyError):
            problem = "is not a date or an epoch number"
        raise ValueError(f"time {text!r:.60} {problem}. Write it like 2026-03-01T12:00:00Z.")

    def _parse(self, text: str) -> str:
        if len(text) > MAX_ATTRIBUTE_LENGTH:
            raise ValueError(text)
        if match := _RFC_3339.fullmatch(text):
            datetime.fromisoformat(f"{match[1]}T{match[2]}{match[4]}")
            return text
        text = " ".join(text.lower().split())
        if match := _COMPACT.fullmatch(text):
            text = "{}-{}-{} {}:{}:{}".format(*match.groups("00")) + (match[7] or "")
            text += match[8] or ""
        elif _NUMBER.fullmatch(text):
            return _from_epoch(text)
        text = _without_brackets(text)
        if clock := _CLOCK.search(text):
            day = self._date(f"{text[: clock.start()]} {text[clock.end() :]}")
            return f"{day}T{_time_of_day(clock)}"
        return f"{self._date(text)}T00:00:00Z"

    def _date(self, text: str) -> date:
        parts = re.findall(r"\d+|[^\W\d]+", _DECORATION.sub(" ", text))
        if len(parts) == 4 and re.fullmatch(r"[a-z]{1,3}t", zone := max(parts, key=_is_unknown)):
            raise _AmbiguousError(f"a zone needs an offset, not a name such as {zone.upper()}")
        first, second, third = parts
        if len(first) == 4 and first.isdigit():
            return date(int(first), _MONTH_NUMBERS.get(second) or int(second), int(third))
        if len(third) != 4 and third.isdigit():
            raise _AmbiguousError("its year does not have four digits")
        if not first.isdigit():
            return date(int(third), _MONTH_NUMBERS[first], int(second))
        if not second.isdigit():
            return date(int(third), _MONTH_NUMBERS[second], int(first))
        # Wherever dates are written with dots, the day comes first.
        if _DOTTED.search(text) or self._has_day_first(int(first), int(second)):
            return date(int(third), int(second), int(first))
        return date(int(third), int(first), int(second))

    def _has_day_first(self, first: int, second: int) -> bool:
        if (first > 12) != (second > 12):
            if self._is_day_first == (second > 12):
                raise _AmbiguousError("rows above have the day and the month the other way round")
            self._is_day_first = first > 12
        elif self._is_day_first is None and first != second and first <= 12:
            raise _AmbiguousError("either the day or the month may come first")
        return bool(self._is_day_first)


def _without_brackets(text: str) -> str:
    """After an offset, brackets hold its name. Otherwise they may hold the zone itself."""
    if (clock := _CLOCK.search(text)) and clock["sign"]:
        return _REMARK.sub(" ", text)
    return text.replace("(", " ").replace(")", " ")


def _is_unknown(word: str) -> bool:
    return not word.isdigit() and word not in _MONTH_NUMBERS


def _time_of_day(clock: re.Match[str]) -> str:
    hour = int(clock["hour"])
    if clock["half"]:
        if hour > 12:
            raise ValueError(hour)
        hour = hour % 12 + (12 if clock["half"] == "p" else 0)
    whole = time(hour, int(clock["minute"]), int(clock["second"] or 0))
    part = f".{clock['part']}" if clock["part"] else ""
    if not clock["sign"]:
        return f"{whole}{part}Z"
    offset = time(int(clock["hours"]), int(clock["minutes"] or 0))
    return f"{whole}{part}{clock['sign']}{offset:%H:%M}"


def _from_epoch(text: str) -> str:
    if _COMPACT_MINUTE.fullmatch(text):
        raise _AmbiguousError("it may be a date or epoch milliseconds")
    for places in (0, 3, 6, 9):
        whole, _, part = f"{Decimal(text).scaleb(-places):f}".partition(".")
        if int(whole) in _EPOCH_SECONDS or not Decimal(text):
            moment = datetime.fromtimestamp(int(whole), UTC)
            return f"{moment:%Y-%m-%dT%H:%M:%S}.{part}".rstrip("0").rstrip(".") + "Z"
    raise _AmbiguousError("as an epoch number, its size does not tell its unit")
