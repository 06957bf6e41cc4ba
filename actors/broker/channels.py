"""The names of a node's channels, in order, so that a pattern or a page need not visit them all."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Iterator, Mapping

from ...model.batch import Tally
from ...model.filter import Filter
from ...model.steps import Steps

_NAMES_PER_STEP = 200


class ChannelNames:
    def __init__(self, names: Iterable[str]) -> None:
        self._sorted = sorted(names)
        self._new: list[str] = []

    def add(self, name: str) -> None:
        self._new.append(name)

    def after(self, name: str, prefix: str = "") -> Iterator[list[str]]:
        """Those that start with `prefix`, a few at a time. Channels may be added on the way."""
        while True:
            names = self._in_order()
            start = max(bisect_right(names, name), bisect_left(names, prefix))
            end = bisect_left(names, prefix + "\x7f")
            if start >= end:
                return
            part = names[start : min(end, start + _NAMES_PER_STEP)]
            yield part
            name = part[-1]

    def _in_order(self) -> list[str]:
        if len(self._new) > _NAMES_PER_STEP:
            self._sorted += self._new
            self._sorted.sort()
        else:
            for name in self._new:
                insort(self._sorted, name)
        self._new.clear()
        return self._sorted

    def near(self, filter: Filter) -> Iterable[list[str]]:
        """All that it covers and maybe others, which need not exist. None comes twice."""
        if filter.is_one_channel:
            yield [filter.channel]
            return
        prefixes: tuple[str, ...] = ()
        for prefix in sorted(own.partition("*")[0] for own in filter.patterns if "*" in own):
            if not prefix.startswith(prefixes):
                prefixes += (prefix,)
                yield from self.after("", prefix)
        yield [*{own for own in filter.patterns if not own.startswith(prefixes)}]

    def have_events(self, tallies: Mapping[str, Tally], filter: Filter, after: int) -> Steps[bool]:
        """Whether `tallies` has an event after `after` on one of the filter's channels."""
        for names in self.near(filter):
            for name in names:
                if (tally := tallies.get(name)) and tally.last > after and filter.covers(name):
                    return True
            yield
        return False
