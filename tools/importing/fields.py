"""The attributes that `--id-field` and its like take from a row. A bad one is a `ValueError`."""

from collections.abc import Iterable

import msgspec
from msgspec import Raw

from ...model.event import Event
from ..common.terminal import say
from .options import Options
from .times import TimeParser

Members = dict[str, Raw]

_decode_members = msgspec.json.Decoder(Members).decode


class Fields:
    def __init__(self, options: Options) -> None:
        self._options, self._has_fields = options, bool(options.fields())
        self._times = TimeParser(options.day_first, options.zone())
        self._has_found_subject, self._untimed_rows = False, 0

    def apply(self, text: bytes, event: Event) -> None:
        options, row = self._options, members(text) if self._has_fields else {}
        event.source, event.type = options.source or event.source, options.type or event.type
        if options.id_field is not None:
            event.id = _needed(row, options.id_field)
        if options.type_field is not None:
            type = _find(row, options.type_field) or options.type
            event.type = type or _needed(row, options.type_field)
        if options.subject_field is not None:
            subject = _find(row, options.subject_field)
            self._has_found_subject |= subject is not None
            event.subject = subject if subject and subject.strip() else None
        if options.time_field is not None:
            if time := _needed(row, options.time_field, may_be_empty=True).strip():
                event.time = self._times.parse(time)
            else:
                self._untimed_rows += 1

    def report(self) -> None:
        """Says what was let through, but may be a mistake."""
        if self._options.subject_field is not None and not self._has_found_subject:
            say(f"no row has the field {self._options.subject_field!r} to take a subject from.")
        if self._untimed_rows:
            say(f"rows with an empty time, which got that of the import: {self._untimed_rows:,}.")


def members(row: bytes | Raw) -> Members:
    """Nothing, unless `row` is an object."""
    try:
        return _decode_members(row)
    except msgspec.DecodeError:
        return {}


def no_such_field(field: str, names: Iterable[str]) -> str:
    return f"there is no field {field!r}. The row has: {', '.join(names) or 'no fields':.300}."


def _needed(row: Members, field: str, may_be_empty: bool = False) -> str:
    if (value := _find(row, field)) is None:
        raise ValueError(no_such_field(field, row))
    if not (may_be_empty or value.strip()):
        raise ValueError(f"field {field!r} is empty. Fill it in, or name another field.")
    return value


def _find(row: Members, field: str) -> str | None:
    """The value as text, with a number as it was written. Null is empty, and missing is None."""
    if field not in row:
        paths = ((key, field[len(key) + 1 :]) for key in row if field.startswith(f"{key}."))
        values = (_find(members(row[key]), rest) for key, rest in paths)
        return next((value for value in values if value is not None), None)
    text = bytes(row[field])
    if text.startswith(b'"'):
        return msgspec.json.decode(text, type=str)
    if text.startswith((b"{", b"[")):
        raise ValueError(f"field {field!r} holds {text.decode():.40}. Name text or a number.")
    return "" if text == b"null" else text.decode()
