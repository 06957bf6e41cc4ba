"""The events of one batch, encoded once by the client that publishes them.

A payload holds a column per attribute. A column has either one value for each event, or a single
value that all of them share, so `cycle` reads both kinds. All data is one JSON array, which lets a
whole batch be encoded, checked or parsed in a single call.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from itertools import cycle, islice
from typing import Annotated, Any, Self, TypeVar

import msgspec
from msgspec import Meta, Struct

from .data import BINARY
from .encoding import encode_data
from .errors import InvalidEventError
from .event import PLACEMENT, Event, Extensions
from .limits import MAX_ATTRIBUTE_LENGTH, MAX_BATCH_EVENTS

T = TypeVar("T")
Text = Annotated[str, Meta(min_length=1, max_length=MAX_ATTRIBUTE_LENGTH)]
Column = Annotated[tuple[T, ...], Meta(max_length=MAX_BATCH_EVENTS)]

ABSENT = (None,)
STEM_LETTERS = 20
"""All of one client's tokens start with the same letters, this many."""

Row = tuple[Any, ...]
"""One event with its data already encoded, as a value for each of a payload's columns."""

_ENDINGS = list(map(str, range(1000)))
"""Formatting a number takes longer than the rest of making an id."""
_GENERATED_ID = re.compile(r"[0-9a-f]{21,36}-[0-9]{1,6}")


class Payload(Struct, array_like=True, omit_defaults=True, gc=False):
    token: Text
    """Unique to one publish. It recognises a retry, and is the stem of generated ids."""
    data: bytes
    type: Column[Text]
    time: Column[Text]
    subject: Column[Text | None] = ABSENT
    id: Column[Text | None] = ABSENT
    source: Column[Text | None] = ABSENT
    datacontenttype: Column[Text | None] = ABSENT
    extensions: Column[Extensions | None] = ABSENT
    binary: Column[bytes | None] = ABSENT
    """The data of events that carry bytes. Their place in `data` holds null."""
    position: Column[int | None] = ABSENT
    """In a selection, where each event stood in the publish. Generated ids end in it."""

    @classmethod
    def of(cls, events: Sequence[Event], token: str, now: str) -> Self:
        if len(events) == 1:
            return cls.of_one(events[0], token, now)
        values = [event.data for event in events]
        binary: tuple[bytes | None, ...] = ABSENT
        if any(issubclass(kind, BINARY) for kind in set(map(type, values))):
            binary = tuple(bytes(v) if isinstance(v, BINARY) else None for v in values)
            values = [None if isinstance(v, BINARY) else v for v in values]
        extensions = [event.extensions for event in events]
        return cls(
            token,
            encode_data(values),
            column_of([event.type for event in events]),
            tuple([_time(time, now) for time in column_of([event.time for event in events])]),
            column_of([event.subject for event in events]),
            column_of([event.id for event in events]),
            column_of([event.source for event in events]),
            column_of([event.datacontenttype for event in events]),
            tuple(map(own_extensions, extensions)) if any(extensions) else ABSENT,
            binary,
        )

    @classmethod
    def of_one(cls, event: Event, token: str, now: str) -> Self:
        is_binary = isinstance(event.data, BINARY)
        return cls(
            token,
            b"[null]" if is_binary else encode_data([event.data]),
            (event.type,),
            (_time(event.time, now),),
            ABSENT if event.subject is None else (event.subject,),
            ABSENT if event.id is None else (event.id,),
            ABSENT if event.source is None else (event.source,),
            ABSENT if event.datacontenttype is None else (event.datacontenttype,),
            (own_extensions(event.extensions),) if event.extensions else ABSENT,
            (bytes(event.data),) if is_binary else ABSENT,
        )

    @classmethod
    def of_rows(cls, rows: Sequence[Row], token: str, now: str) -> Self:
        data, types, times, subjects, ids, sources, kinds, extensions, binary = zip(*rows)
        return cls(
            token,
            b"[%b]" % b",".join(data),
            column_of(types),
            tuple([_time(time, now) for time in column_of(times)]),
            column_of(subjects),
            column_of(ids),
            column_of(sources),
            column_of(kinds),
            extensions if any(extensions) else ABSENT,
            column_of(binary),
        )

    def encode(self) -> bytes:
        try:
            return _encode(self)
        except (TypeError, ValueError, OverflowError, RecursionError) as error:
            raise InvalidEventError(f"an attribute or extension cannot be sent: {error}.") from None

    def columns(self) -> tuple[tuple[Any, ...], ...]:
        return msgspec.structs.astuple(self)[2:]

    def ids(self, count: int) -> list[str]:
        """Every event's id, given or generated."""
        stem = self.token + "-"
        if self.position == ABSENT:
            endings = _ENDINGS[:count] + list(map(str, range(len(_ENDINGS), count)))
        else:
            endings = list(map(str, each(self.position, count)))
        if self.id == ABSENT:
            return [stem + ending for ending in endings]
        return [id or stem + ending for id, ending in zip(cycle(self.id), endings)]

    def with_ids(self, count: int) -> Self:
        """The same events, as if their generated ids had been given."""
        return msgspec.structs.replace(self, id=tuple(self.ids(count)))

    def ids_given_again(self) -> set[str]:
        """Given ids that look generated, as those from `outcome_unknown` do."""
        return {id for id in self.id if id and _GENERATED_ID.fullmatch(id)}


def tokens_of(generated_ids: Iterable[str]) -> set[str]:
    return {id.partition("-")[0] for id in generated_ids}


def each(column: tuple[T, ...], count: int) -> Iterator[T]:
    """The column's value for each of `count` events."""
    return islice(cycle(column), count)


def column_of(values: Sequence[T]) -> tuple[T, ...]:
    first = values[0]
    shared = first == values[-1] and values.count(first) == len(values)
    return (first,) if shared else tuple(values)


def _time(time: str | datetime | None, now: str) -> str:
    if time is None:
        return now
    return time.isoformat() if isinstance(time, datetime) else time


def own_extensions(extensions: Extensions | None) -> Extensions | None:
    if extensions is None:
        return None
    if not isinstance(extensions, dict):
        raise InvalidEventError("extensions must be a dict of names and values.")
    return {name: value for name, value in extensions.items() if name not in PLACEMENT} or None


_encode = msgspec.msgpack.Encoder().encode
decode_payload = msgspec.msgpack.Decoder(Payload).decode
