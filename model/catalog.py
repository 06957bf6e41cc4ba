"""The catalog of event types, kept as control records in the journal."""

from collections import defaultdict
from typing import Literal

import msgspec
from msgspec import Struct

from .consumers import consumers_after
from .errors import InvalidConfigError, TooLargeError
from .filter import matches_any
from .limits import MAX_NAME_LENGTH, MAX_TYPES
from .listing import Rows, names_after
from .state import JournalState

CATALOG = "catalog"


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


decode_event_type = msgspec.msgpack.Decoder(EventType).decode


def type_rows(state: JournalState, after: str | None) -> Rows[TypeStatus]:
    by_type, by_patterns = defaultdict(set), defaultdict(set)
    for name, consumer in consumers_after(state, None):
        if consumer.filter.types and not consumer.filter.wildcards():
            for type in consumer.filter.types:
                by_type[type].add(name)
        else:
            by_patterns[consumer.filter.types or ("*",)].add(name)
        yield None
    records = dict(state.controls.get(CATALOG, {}))
    for type in names_after(records, after):
        readers = set(by_type.get(type, ()))
        for patterns, names in by_patterns.items():
            if matches_any(patterns, type):
                readers |= names
            yield None
        entry = decode_event_type(records[type])
        yield TypeStatus(type, entry.owner, entry.version, entry.status, sorted(readers))


def check_catalog_change(state: JournalState, type: str, entry: EventType | None) -> None:
    """`entry` is None for a removal."""
    listed = state.controls.get(CATALOG, {})
    if entry is None:
        if type not in listed:
            raise InvalidConfigError(
                f"the catalog has no type {type:.200}. See `tidelog catalog list`."
            )
    elif type not in listed and len(listed) >= MAX_TYPES:
        raise TooLargeError(f"the catalog holds at most {MAX_TYPES:,} types. Remove some.")
    elif "*" in type:
        raise InvalidConfigError(f"type: {type:.200} is a pattern. The catalog lists exact types.")
    elif not all(0 < len(text) <= MAX_NAME_LENGTH for text in (type, entry.owner, entry.version)):
        raise InvalidConfigError(f"a type, owner or version has 1 to {MAX_NAME_LENGTH} characters.")
