"""Which messages go to which channels, and which channels go where."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from ...model.errors import InvalidConfigError
from ...model.filter import NAME_RULE, is_channel_pattern, is_name, matches
from ...model.limits import MAX_PATTERNS

_PLACE = re.compile(r"\{(\d{1,3})\}")
_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9._-]")


@dataclass(frozen=True, slots=True)
class Syntax:
    """How a system writes its filters. NATS calls a topic a subject."""

    separator: str
    one: str
    """The wildcard for one level."""
    rest: str
    """The wildcard for all remaining levels."""
    rest_may_be_empty: bool
    hidden: tuple[str, ...]
    """A wildcard in the first place matches no level that starts with one of these."""
    is_filter: re.Pattern[str]
    example: str

    def match(self, filter: str, topic: str) -> list[str] | None:
        """What each wildcard stands for, or None."""
        wanted, levels, found = filter.split(self.separator), topic.split(self.separator), []
        if self._hides(wanted[0], levels[0]):
            return None
        if wanted[-1] == self.rest:
            fixed = len(wanted) - 1
            if len(levels) < fixed + (not self.rest_may_be_empty):
                return None
            levels[fixed:] = [".".join(levels[fixed:])]
        if len(wanted) != len(levels):
            return None
        for own, level in zip(wanted, levels):
            if own in (self.one, self.rest):
                found.append(level)
            elif own != level:
                return None
        return found

    def union(self, one: str, other: str) -> str | None:
        """A filter that covers both, if some topic matches both."""
        ours, theirs, union = one.split(self.separator), other.split(self.separator), list[str]()
        if self._hides(ours[0], theirs[0]) or self._hides(theirs[0], ours[0]):
            return None
        for own, their in zip(ours, theirs):
            if self.rest in (own, their):
                return self.separator.join([*union, self.rest])
            if own != their and self.one not in (own, their):
                return None
            union.append(own if own == their else self.one)
        extra = ours[len(union) :] + theirs[len(union) :]
        if not extra or (extra == [self.rest] and self.rest_may_be_empty):
            return self.separator.join(union + extra)
        return None

    def _hides(self, first_of_filter: str, first_level: str) -> bool:
        return first_of_filter in (self.one, self.rest) and first_level.startswith(self.hidden)


@dataclass(frozen=True, slots=True)
class Routes:
    syntax: Syntax
    inward: Sequence[tuple[str, str]]
    """Filters, each with a channel that may hold `{1}`."""
    outward: Sequence[tuple[str, str]]
    """Channel patterns, each with where its events go."""

    @classmethod
    def parse(cls, syntax: Syntax, ins: Sequence[str], outs: Iterable[tuple[str, str]]) -> Self:
        routes = cls(syntax, [_parse_in(syntax, text) for text in ins], list(outs))
        if not (routes.inward or routes.outward):
            raise InvalidConfigError("the bridge has nothing to do. See --help for its routes.")
        for pattern, _ in routes.outward:
            if not is_channel_pattern(pattern):
                raise InvalidConfigError(
                    f"{pattern!r:.220} is not a channel name or pattern. "
                    f"Use {NAME_RULE}, and '*' for any run of characters."
                )
        if max(len(ins), len(routes.outward)) > MAX_PATTERNS:
            raise InvalidConfigError(f"a bridge has at most {MAX_PATTERNS} routes each way.")
        return routes

    def subscriptions(self) -> list[str]:
        """Filters of which no two overlap, since a server may send a message once for each."""
        apart, filters = list[str](), [filter for filter, _ in self.inward]
        while filters:
            filter = filters.pop()
            for other in apart:
                if union := self.syntax.union(filter, other):
                    apart.remove(other)
                    filters.append(union)
                    break
            else:
                apart.append(filter)
        return sorted(apart)

    def channels_for(self, topic: str) -> list[str]:
        channels = (
            _fill(channel, found)
            for filter, channel in self.inward
            if (found := self.syntax.match(filter, topic)) is not None
        )
        return list(dict.fromkeys(channels))

    def routes_for(self, channel: str) -> list[str]:
        return list(dict.fromkeys(to for pattern, to in self.outward if matches(pattern, channel)))


def _parse_in(syntax: Syntax, text: str) -> tuple[str, str]:
    filter, _, channel = text.rpartition("=")
    if not (syntax.is_filter.fullmatch(filter) and filter.isprintable()):
        raise InvalidConfigError(
            f"in: {text!r:.220} does not start with a filter. Write it like '{syntax.example}'."
        )
    wildcards = sum(level in (syntax.one, syntax.rest) for level in filter.split(syntax.separator))
    for place in _PLACE.finditer(channel):
        if not 0 < int(place[1]) <= wildcards:
            raise InvalidConfigError(f"in: {filter!r:.220} has no wildcard for {place[0]}.")
    if not is_name(_PLACE.sub("x", channel)):
        raise InvalidConfigError(f"in: {channel!r:.220} is not a channel name. Use {NAME_RULE}.")
    return filter, channel


def _fill(channel: str, found: list[str]) -> str:
    return _PLACE.sub(lambda at: _NOT_IN_A_NAME.sub("_", found[int(at[1]) - 1]) or "_", channel)
