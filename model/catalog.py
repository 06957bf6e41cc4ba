"""The catalog of event types, kept as control records in the journal."""

from typing import Literal

import msgspec
from msgspec import Struct

from .consumers import consumers_of
from .errors import InvalidConfigError
from .filter import matches_any
from .limits import MAX_NAME_LENGTH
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
