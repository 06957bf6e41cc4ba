"""`tidelog dead`. The letters are events of `dead.NAME`, and the consumer knows their fates."""

import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ...client import Bus
from ...model.consumers import DEAD_PREFIX, check_consumer_name
from ...model.cursor import Cursor
from ...model.dead_letters import ATTEMPTS, ERROR, FROM_BRIDGE, FROM_CHANNEL, is_for
from ...model.errors import ConflictError, SubscriptionNotFoundError, UnsupportedError
from ...model.event import Event
from ...model.expiry import has_expired
from ...model.filter import Filter
from ...model.ledger import Letters
from ...model.ranges import RangeSet
from ...model.units import counted
from ...transport.directory.layout import NodeDirectory
from ...transport.messages.client import Done
from ...transport.messages.consumers import Books, GetBooks, RetryLetters
from ..common.access import ask
from ..common.connecting import open_bus
from ..common.tables import print_listing
from ..common.terminal import say

_COLUMNS = "id", "channel", "type", "subject", "attempts", "state", "error"
_WHY_NOT = {
    "bridge": "set aside by a bridge, which cannot run anything again",
    "expired": "past `expirytime`, and now off the list",
    "foreign": "not from what this consumer reads",
}


class _DeadChannel:
    def __init__(self, bus: Bus, directory: NodeDirectory, name: str) -> None:
        own_name = name.rpartition("/")[2]  # A remote client's consumer is CLIENT/NAME.
        check_consumer_name(own_name)
        self._bus, self.name = bus, DEAD_PREFIX + own_name
        self.books: Books | None = None
        self.why_no_books: Exception | None = None
        self.oldest = 0
        """The number of the oldest letter kept, once one has been read."""
        try:
            self.books = ask(directory, GetBooks(name), Books)
        except UnsupportedError as error:
            self.why_no_books = error
        except SubscriptionNotFoundError as error:
            self.why_no_books = error
            if not any(bus.read(self.name, last=1, raw=True)):  # A bridge may have no consumer.
                raise

    def unresolved(self) -> Iterator[tuple[Event, str, tuple[int, int]]]:
        """Each letter with its state, and its range of numbers back to the letter before it."""
        letters, previous = self.books.letters if self.books else Letters(), 0
        for letter in self._bus.read(self.name, raw=True):
            seq = Cursor.parse(letter.cursor).seq
            self.oldest = self.oldest or seq
            if not letters.is_resolved(seq):
                state = _state(letter, self.books.filter if self.books else None)
                is_asked = state == "failed" and letters.is_asked(seq)
                yield letter, "retrying" if is_asked else state, (previous + 1, seq + 1)
            previous = seq


def _state(letter: Event, filter: Filter | None) -> str:
    if FROM_BRIDGE in letter.extensions:
        return "bridge"
    if filter and not is_for(letter, filter):
        return "foreign"
    return "expired" if has_expired(letter, time.time()) else "failed"


def _row(letter: Event, state: str) -> dict[str, Any]:
    return {
        "id": letter.id,
        "channel": letter.extensions.get(FROM_CHANNEL),
        "type": letter.type,
        "subject": letter.subject,
        "time": letter.time,
        "attempts": letter.extensions.get(ATTEMPTS),
        "state": state,
        "error": letter.extensions.get(ERROR),
        "cursor": letter.cursor,
    }


def print_dead_letters(directory: NodeDirectory, name: str, as_json: bool) -> None:
    with open_bus(directory) as bus:
        channel = _DeadChannel(bus, directory, name)
        rows = [_row(letter, state) for letter, state, _ in channel.unresolved()]
    if rows or as_json:
        print_listing(_COLUMNS, rows, as_json)
    else:
        say(f"{name} has no dead letters")


def retry_dead_letters(directory: NodeDirectory, name: str, id: str | None) -> None:
    ranges, given_up, states = RangeSet(), RangeSet(), Counter[str]()
    with open_bus(directory) as bus:
        channel = _DeadChannel(bus, directory, name)
        for letter, state, covers in channel.unresolved():
            if id is None or letter.id == id:
                states[state] += 1
                if state not in _WHY_NOT:
                    ranges.add(*covers)
                elif state == "expired":
                    given_up.add(*covers)
    if ranges.bounds or given_up.bounds:
        if channel.why_no_books:
            raise channel.why_no_books
        if channel.oldest > 1:
            given_up.add(1, channel.oldest)
        ask(directory, RetryLetters(name, ranges, given_up), Done)
    left_out = [
        f"{counted(states[state], 'dead letter')} cannot be run again: {why}."
        for state, why in _WHY_NOT.items()
        if states[state]
    ]
    if left_out:
        left_out.append(f"`tidelog read {channel.name}` gives the events, to be published anew.")
    if ranges.bounds:
        assert channel.books
        when = "now" if channel.books.is_held else "when it next works. None is working now"
        count = counted(states["failed"] + states["retrying"], "event")
        say(" ".join([f"the pool of {name} will run {count} again {when}.", *left_out]))
    elif left_out:
        raise ConflictError(" ".join(left_out))
    elif id is not None:
        raise ConflictError(
            f"{name} has no dead letter with the id {id!r:.200}. See `tidelog dead list {name}`."
        )
    else:
        say(f"{name} has no dead letters")
