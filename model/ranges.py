"""Which events a node has, as ranges of each origin's numbers."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, pairwise

from msgspec import Struct

from .limits import MAX_NUMBER
from .steps import STEP_ITEMS


class RangeSet(Struct, array_like=True, gc=False):
    """A set of integers, kept as the rising bounds of half-open ranges."""

    bounds: list[int] = []

    def __post_init__(self) -> None:
        bounds = self.bounds
        if len(bounds) == 2 and 0 < bounds[0] < bounds[1] <= MAX_NUMBER:
            return  # Nearly every one is a single range, and a node can have millions.
        if len(bounds) % 2 or any(a >= b for a, b in pairwise([0, *bounds, MAX_NUMBER + 1])):
            raise ValueError("range bounds must be event numbers, in rising pairs")

    def add(self, start: int, stop: int) -> None:
        bounds = self.bounds
        if bounds and bounds[-1] == start:
            bounds[-1] = stop
        else:
            self._splice(start, stop, parity=0)

    def discard(self, start: int, stop: int) -> None:
        self._splice(start, stop, parity=1)

    def _splice(self, start: int, stop: int, parity: int) -> None:
        # A number is in the set when an odd count of bounds lies at or below it.
        left, right = bisect_left(self.bounds, start), bisect_right(self.bounds, stop)
        self.bounds[left:right] = [start] * (left % 2 == parity) + [stop] * (right % 2 == parity)

    def overlaps(self, start: int, stop: int) -> bool:
        left = bisect_right(self.bounds, start)
        return left % 2 == 1 or left < bisect_left(self.bounds, stop)

    def covers(self, start: int, stop: int) -> bool:
        left = bisect_right(self.bounds, start)
        return left % 2 == 1 and stop <= self.bounds[left]

    def count_in(self, start: int, stop: int) -> int:
        left, right = bisect_right(self.bounds, start), bisect_left(self.bounds, stop)
        bounds = [start] * (left % 2) + self.bounds[left:right] + [stop] * (right % 2)
        return sum(bounds[1::2]) - sum(bounds[::2])

    def near(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """The ranges that overlap this one."""
        left, right = bisect_right(self.bounds, start), bisect_left(self.bounds, stop)
        bounds = iter(self.bounds[left - left % 2 : right + right % 2])
        return zip(bounds, bounds)

    def __iter__(self) -> Iterator[tuple[int, int]]:
        bounds = iter(self.bounds.copy())
        return zip(bounds, bounds)


Span = tuple[str, int, int, int]
"""A channel, an origin, and a half-open range of that origin's numbers on the channel."""


class Inventory(Struct, array_like=True):
    """A set of events, by channel and origin. It never holds an empty entry."""

    channels: dict[str, dict[int, RangeSet]] = {}

    @classmethod
    def of(cls, spans: Iterable[Span]) -> "Inventory":
        inventory = cls()
        for span in spans:
            inventory.add(*span)
        return inventory

    def __bool__(self) -> bool:
        return bool(self.channels)

    def __iter__(self) -> Iterator[Span]:
        for channel, origins in self.channels.items():
            for origin_id, ranges in origins.items():
                for start, stop in ranges:
                    yield channel, origin_id, start, stop

    def ranges(self, channel: str, origin_id: int) -> RangeSet | None:
        origins = self.channels.get(channel)
        return origins.get(origin_id) if origins else None

    def add(self, channel: str, origin_id: int, start: int, stop: int) -> None:
        origins = self.channels.get(channel)
        if origins and origin_id in origins:
            origins[origin_id].add(start, stop)
        else:
            self.channels.setdefault(channel, {})[origin_id] = RangeSet([start, stop])

    def discard(self, channel: str, origin_id: int, start: int, stop: int) -> None:
        ranges = self.ranges(channel, origin_id)
        if ranges is None:
            return
        ranges.discard(start, stop)
        if not ranges.bounds:
            del self.channels[channel][origin_id]
            if not self.channels[channel]:
                del self.channels[channel]

    def has_any(self, channel: str, origin_id: int, start: int, stop: int) -> bool:
        ranges = self.ranges(channel, origin_id)
        return ranges is not None and ranges.overlaps(start, stop)

    def has_all(self, span: Span) -> bool:
        ranges = self.ranges(span[0], span[1])
        return ranges is not None and ranges.covers(span[2], span[3])

    def count_in(self, span: Span) -> int:
        ranges = self.ranges(span[0], span[1])
        return ranges.count_in(span[2], span[3]) if ranges else 0

    def overlaps(self, other: "Inventory") -> bool:
        return any(other.has_any(*span) for span in self)

    def update(self, other: "Inventory") -> None:
        for channel, origins in other.channels.items():
            if channel not in self.channels:
                self.channels[channel] = _copy(origins)
                continue
            for origin_id, ranges in origins.items():
                for start, stop in ranges:
                    self.add(channel, origin_id, start, stop)

    def subtract(self, other: "Inventory") -> None:
        """Takes time in proportion to `other`, where `minus` takes it in proportion to `self`."""
        if self.channels:
            for span in other:
                self.discard(*span)

    def minus(self, other: "Inventory") -> "Inventory":
        rest = Inventory()
        for channel, origins in self.channels.items():
            if (theirs := other.channels.get(channel, {})) == origins:
                continue
            if differing := {id: own for id, own in origins.items() if own != theirs.get(id)}:
                rest.channels[channel] = _copy(differing)
                for origin_id in differing.keys() & theirs.keys():
                    own = origins[origin_id].bounds or [0]  # A peer can send one that is empty.
                    for start, stop in theirs[origin_id].near(own[0], own[-1]):
                        rest.discard(channel, origin_id, start, stop)
        return rest

    def shared_with(self, other: "Inventory") -> "Inventory":
        """Takes time in proportion to `self`."""
        return self.minus(self.minus(other))

    def copy(self) -> "Inventory":
        return Inventory({channel: _copy(origins) for channel, origins in self.channels.items()})

    def on(self, wanted: Callable[[str], bool]) -> "Inventory":
        """A copy that has only the `wanted` channels."""
        return Inventory({name: _copy(own) for name, own in self.channels.items() if wanted(name)})

    def pages(self) -> Iterator["Inventory"]:
        """Copies of its parts, each of a bounded size. It may change between two of them."""
        spans = (
            (channel, origin_id, start, stop)
            for channel in list(self.channels)
            for origin_id, ranges in list(self.channels.get(channel, {}).items())
            for start, stop in ranges
        )
        while part := list(islice(spans, STEP_ITEMS)):
            yield Inventory.of(part)

    def count_spans(self) -> int:
        return (
            sum(len(own.bounds) for origins in self.channels.values() for own in origins.values())
            // 2
        )

    def origins(self) -> set[int]:
        return {origin_id for origins in self.channels.values() for origin_id in origins}

    def count(self) -> int:
        sets = (own for origins in self.channels.values() for own in origins.values())
        bounds = [bound for own in sets for bound in own.bounds]
        return min(sum(bounds[1::2]) - sum(bounds[::2]), MAX_NUMBER)


def _copy(origins: dict[int, RangeSet]) -> dict[int, RangeSet]:
    return {origin_id: RangeSet(ranges.bounds.copy()) for origin_id, ranges in origins.items()}
