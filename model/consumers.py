"""Named consumers: a filter and a position, kept as a control record in the journal."""

from collections.abc import Iterator

import msgspec
from msgspec import Struct

from .errors import InvalidConfigError
from .filter import NAME_RULE, Filter, is_name
from .ledger import Ledger, Letters, Running
from .limits import MAX_NAME_LENGTH
from .listing import names_after
from .state import JournalState

CONSUMERS = "consumers"
DEAD_PREFIX = "dead."
"""A consumer's events that no attempt could handle go to this channel, followed by its name."""


class Consumer(Struct, frozen=True, array_like=True):
    filter: Filter
    cursor: str
    repairs: int
    holder: str | None = None
    """The pool that last held it, so that a new broker does not give it away at once."""
    ledger: Ledger | None = None
    letters: Letters | None = None

    def as_listed(self, name: str) -> Filter:
        """Its filter for people. A local one that is `within` patterns is a bridge's."""
        if "/" in name or not self.filter.within:
            return self.filter
        return Filter(",".join(self.filter.within))


class ConsumerStatus(Struct):
    name: str
    channel: str
    types: tuple[str, ...]
    subject: str | None
    cursor: str
    lag: int | None = None
    """How many events wait for it. None if that cannot be told, and then `problem` says why."""
    problem: str | None = None
    """That, or a job that seems to hang."""
    backlog: int | None = None
    """Its lag, with at most how many it has lost if retention has overtaken it."""
    running: list[Running] = []
    """What its pool is working on, the longest first."""


decode_consumer = msgspec.msgpack.Decoder(Consumer).decode


def check_consumer_name(name: str) -> None:
    if not is_name(name) or not is_name(DEAD_PREFIX + name):
        longest = MAX_NAME_LENGTH - len(DEAD_PREFIX)
        rule = NAME_RULE.replace(str(MAX_NAME_LENGTH), str(longest))
        raise InvalidConfigError(f"consumer: {name!r:.220} is not a name. Use {rule}.")


def consumers_after(state: JournalState, after: str | None) -> Iterator[tuple[str, Consumer]]:
    """In the order of their names. The state may change on the way."""
    records = state.controls.get(CONSUMERS, {})
    for name in names_after(records, after):
        if record := records.get(name):
            yield name, decode_consumer(record)
