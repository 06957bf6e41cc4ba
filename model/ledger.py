"""What a pool leaves with the node beside its position, and what it says of its running jobs.

A pool reads in order and finishes in any order. So its ledger names how far it has read, and the
few events up to there that are not finished. Its size follows those, and not the finished ones.
"""

from enum import IntEnum
from typing import Annotated

from msgspec import Meta, Struct, field

from .cursor import Cursor
from .limits import MAX_NAME_LENGTH, MAX_NUMBER
from .ranges import RangeSet

MAX_RUNNING = 32
"""So many jobs of one pool are listed: those that have run for longest."""

LONGEST_JOB_S = 1e12

_NOWHERE = Cursor(0, 0)

_Number = Annotated[int, Meta(ge=0, le=MAX_NUMBER)]
_Count = Annotated[int, Meta(ge=0, le=1 << 32)]
_Text = Annotated[str, Meta(max_length=MAX_NAME_LENGTH)]


class Stage(IntEnum):
    WAITING = 0
    RUNNING = 1
    ORPHANED = 2
    """Its last try was running when a pool died."""
    FATAL = 3
    """That was the last try that it had, and no other event's. It is to be set aside."""


class Stretch(Struct, array_like=True, gc=False):
    """Unfinished events that fare alike: all of the consumer's from one number to another."""

    first: _Number
    last: _Number
    events: _Count
    tries: _Count
    """One that is running included."""
    stage: Stage


class Ledger(Struct, array_like=True):
    reached: Cursor = _NOWHERE
    """Every event up to here is finished, unless it is in `unfinished`.

    Its epoch tells whose numbers the ledger has: a restore gives them to other events.
    """
    unfinished: list[Stretch] = []
    retried: list[Stretch] = []
    """The dead letters that have been tried again, and are not finished."""
    is_final: bool = True
    """False from a pool's first try until it has stopped in good order."""
    serial: _Number = 0
    is_exact: bool = False
    """Whether its pool would save again before another try, so that no other can have killed it."""


class Letters(Struct, array_like=True):
    """What has become of a consumer's dead letters, by their sequence numbers.

    A range may reach back to the letter before it, so that neighbours join.
    """

    asked: RangeSet = field(default_factory=RangeSet)
    """Its pool is to run these again."""
    resolved: RangeSet = field(default_factory=RangeSet)
    """These were run again, or given up. One that failed again has a newer letter."""

    def ask(self, ranges: RangeSet) -> None:
        for start, stop in ranges:
            self.asked.add(start, stop)
        for start, stop in self.resolved:
            self.asked.discard(start, stop)

    def resolve(self, ranges: RangeSet) -> None:
        for start, stop in ranges:
            self.asked.discard(start, stop)
            self.resolved.add(start, stop)

    def is_asked(self, seq: int) -> bool:
        return self.asked.covers(seq, seq + 1)

    def is_resolved(self, seq: int) -> bool:
        return self.resolved.covers(seq, seq + 1)


class Running(Struct):
    """One call of a handler. Of a batch, `id` and `cursor` are the first event's."""

    id: _Text
    cursor: _Text
    events: _Count
    attempt: _Count
    seconds: Annotated[float, Meta(ge=0, le=LONGEST_JOB_S)]
    is_stuck: bool = False
    """Whether it has run for long, and no `job_timeout` will end it."""
