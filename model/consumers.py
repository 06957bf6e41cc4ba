"""Named consumers: a filter and a position, kept as a control record in the journal."""

from collections.abc import Iterator

import msgspec
from msgspec import Struct

from .filter import Filter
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


class ConsumerStatus(Struct):
    name: str
    channel: str
    types: tuple[str, ...]
    subject: str | None
    cursor: str
    lag: int | None = None
    """How many events wait for it. None if that cannot be told, and then `problem` says why."""
    problem: str | None = None
    backlog: int | None = None
    """Its lag, with at most how many it has lost if retention has overtaken it."""


decode_consumer = msgspec.msgpack.Decoder(Consumer).decode


def consumers_after(state: JournalState, after: str | None) -> Iterator[tuple[str, Consumer]]:
    """In the order of their names. The state may change on the way."""
    records = state.controls.get(CONSUMERS, {})
    for name in names_after(records, after):
        if record := records.get(name):
            yield name, decode_consumer(record)
