"""Walks many channels at once, each between two places of its own."""

from collections.abc import Iterator

from ..model.batch import Entry
from ..model.columns import Selector
from ..model.filter import Filter
from ..model.steps import finish
from ..model.taken import Claim
from .replay import Replay, Search

Bounds = dict[str, tuple[int, int]]
"""For each channel: after which sequence number, and until which."""


def walk_channels(replay: Replay, bounds: Bounds) -> Iterator[Entry | None]:
    """None is a pause. The caller takes a channel out of `bounds` once it has seen enough."""
    position = 0
    while True:
        for channel in [c for c, (after, until) in bounds.items() if until <= max(after, position)]:
            del bounds[channel]
        if not (count := len(bounds)):
            return
        position = max(position, replay.floor(), min(after for after, _ in bounds.values()))
        ends = sorted(until for _, until in bounds.values())
        # Once half of the channels are done, a search for the others reads less.
        end = ends[(count - 1) // 2]
        for entries in replay.forward(position, end, Search.of([*map(Filter, bounds)])):
            for entry in entries:
                own = bounds.get(entry.batch.channel)
                if own and own[0] < entry.last and entry.seq <= own[1]:
                    yield entry
                position = entry.last
            yield None
            if len(bounds) <= count // 2:
                break
        else:
            position = max(position, end)


def untaken_events(entry: Entry, claim: Claim, selector: Selector) -> int:
    """How many of the entry's events are not taken."""
    if claim.filter is None and claim.position >= entry.last:
        return 0
    filter = claim.filter or Filter(entry.batch.channel)
    taken = finish(selector.offsets(entry, filter)) if claim.position >= entry.seq else ()
    passed = sum(offset <= claim.position - entry.seq for offset in taken)
    return entry.batch.count - len(entry.hidden) - passed
