"""How much of a file has been dropped, worked out from its summary, without reading it."""

from dataclasses import dataclass
from typing import Self

from ...model.dropped import Dropped
from ...model.state import JournalState


@dataclass(frozen=True, slots=True)
class Wear:
    """A weight is about the bytes that events had as they were published."""

    contents: JournalState
    """What the file has ever held, on the channels that still have events in it."""
    live: int
    dropped: int
    """The weight of what is dropped and still takes space."""
    shed: int
    """That of all that is dropped, so of what a new pack in its place would be without."""

    @classmethod
    def of(cls, contents: JournalState, dropped: Dropped, shed_before: int) -> Self:
        rest, live, shed = JournalState(contents.head), 0, 0
        for name, origins in contents.held.channels.items():
            spans = [(name, origin, *own) for origin, ranges in origins.items() for own in ranges]
            events = sum(stop - start for _, _, start, stop in spans)
            gone = sum(map(dropped.held.count_in, spans))
            weight = 1 + contents.channels[name].bytes // events
            live, shed = live + weight * (events - gone), shed + weight * gone
            if gone < events:
                rest.channels[name], rest.held.channels[name] = contents.channels[name], origins
        return cls(rest, live, max(0, shed - shed_before), shed)

    @property
    def left(self) -> int:
        return self.live + self.dropped

    @property
    def is_all_dropped(self) -> bool:
        return not self.live

    @property
    def live_channels(self) -> list[str]:
        return list(self.contents.channels)
