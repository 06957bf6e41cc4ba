"""Named consumers and the catalog of event types. Both are control records in the journal."""

from typing import Literal

import msgspec
from msgspec import Struct

from .errors import InvalidConfigError
from .filter import Filter, matches_any
from .limits import MAX_NAME_LENGTH
from .state import JournalState

CONSUMERS = "consumers"
CATALOG = "catalog"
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


class EventType(Struct, frozen=True, array_like=True):
    owner: str
    version: str
    status: Literal["draft", "active", "deprecated"] = "active"


class TypeStatus(Struct):
    type: str
    owner: str
    version: str
    status: str
    consumers: list[str]


encode_record = msgspec.msgpack.Encoder().encode
decode_consumer = msgspec.msgpack.Decoder(Consumer).decode
decode_event_type = msgspec.msgpack.Decoder(EventType).decode


def consumers_of(state: JournalState) -> dict[str, Consumer]:
    records = sorted(state.controls.get(CONSUMERS, {}).items())
    return {name: decode_consumer(record) for name, record in records}


def catalog_of(state: JournalState) -> list[TypeStatus]:
    consumers, listing = consumers_of(state), []
    for type, record in sorted(state.controls.get(CATALOG, {}).items()):
        readers = [n for n, c in consumers.items() if matches_any(c.filter.types or "*", type)]
        entry = decode_event_type(record)
        listing.append(TypeStatus(type, entry.owner, entry.version, entry.status, readers))
    return listing


def check_catalog_change(state: JournalState, type: str, entry: EventType | None) -> None:
    """`entry` is None for a removal."""
    if entry is None:
        if type not in state.controls.get(CATALOG, ()):
            raise InvalidConfigError(f"the catalog has no type {type}. See `tidelog catalog list`.")
    elif "*" in type:
        raise InvalidConfigError(f"type: {type} is a pattern. The catalog lists exact types.")
    elif not all(0 < len(text) <= MAX_NAME_LENGTH for text in (type, entry.owner, entry.version)):
        raise InvalidConfigError(f"a type, owner or version has 1 to {MAX_NAME_LENGTH} characters.")
