"""The event that each row stands for."""

from collections.abc import Iterator
from contextlib import closing
from itertools import chain

import msgspec
from msgspec import Raw, Struct

from ...model.cloudevents import from_json
from ...model.data import TOO_DEEP
from ...model.errors import InvalidEventError
from ...model.event import DEFAULT_TYPE, Event
from ..terminal import say
from .content import Content
from .fields import Members, find, members, no_such_field
from .formats import read_rows
from .ids import DerivedIds, GivenIds
from .options import Options
from .rows import BadRowError, Rows
from .times import TimeParser

Events = Iterator[tuple[int, Event]]
"""Each with the line that its row starts on."""


class _Envelope(Struct):
    specversion: Raw
    id: Raw
    source: Raw
    type: Raw


def read_events(content: Content, name: str | None, options: Options) -> Events:
    """With no `name`, this is a stream, where a row that comes again is a new event."""
    rows = read_rows(content, name or "", options)
    first = next(rows, None)
    if first is None:
        return iter(())
    rows = chain([first], rows)
    if options.format == "cloudevents" or (not options.format and _is_envelope(first[1])):
        return _with_attributes(rows, options, None, is_enveloped=True)
    ids = DerivedIds(name) if name and options.id_field is None else None
    if options.fields():
        return _with_attributes(rows, options, ids, is_enveloped=False)
    source, type = options.source, options.type or DEFAULT_TYPE
    return (
        (line, Event(Raw(row), ids.next(row) if ids else None, source, type)) for line, row in rows
    )


def _is_envelope(row: bytes) -> bool:
    try:
        msgspec.json.decode(row, type=_Envelope)
    except msgspec.DecodeError:
        return False
    return True


def _with_attributes(
    rows: Rows, options: Options, derived: DerivedIds | None, is_enveloped: bool
) -> Events:
    fields = _Fields(options)
    with closing(GivenIds()) as given:
        for line, row in rows:
            try:
                event = from_json(row) if is_enveloped else Event(Raw(row))
                fields.apply(row, event)
                if event.id is not None:
                    given.claim(event.id, event.source or "", _substance(event), line)
                elif derived:
                    event.id = derived.next(row)
            except (ValueError, InvalidEventError) as error:
                raise BadRowError(line, str(error)) from None
            except RecursionError:
                raise BadRowError(line, TOO_DEEP) from None
            yield line, event
    fields.report()


def _substance(event: Event) -> bytes:
    """What two events with one id must share, to be the same event."""
    about = event.type, event.subject, event.time, event.datacontenttype, event.extensions
    return msgspec.json.format(msgspec.json.encode((about, event.data), order="sorted"), indent=-1)


class _Fields:
    """Sets the attributes that the options ask for."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._has_fields = bool(options.fields())
        self._times = TimeParser()
        self._has_found_subject = False
        self._untimed_rows = 0

    def apply(self, text: bytes, event: Event) -> None:
        options = self._options
        row = members(text) if self._has_fields else {}
        event.source = options.source or event.source
        event.type = options.type or event.type
        if options.id_field is not None:
            event.id = _filled(row, options.id_field)
        if options.type_field is not None:
            type = find(row, options.type_field) or options.type
            event.type = type or _filled(row, options.type_field)
        if options.subject_field is not None:
            subject = find(row, options.subject_field)
            self._has_found_subject |= subject is not None
            event.subject = subject if subject and subject.strip() else None
        if options.time_field is not None:
            if time := _present(row, options.time_field).strip():
                event.time = self._times.parse(time)
            else:
                self._untimed_rows += 1

    def report(self) -> None:
        """Says what was let through, but may be a mistake."""
        if self._options.subject_field is not None and not self._has_found_subject:
            say(f"no row has the field {self._options.subject_field!r} to take a subject from.")
        if self._untimed_rows:
            say(f"rows with an empty time, which got that of the import: {self._untimed_rows:,}.")


def _present(row: Members, field: str) -> str:
    value = find(row, field)
    if value is None:
        raise ValueError(no_such_field(field, row))
    return value


def _filled(row: Members, field: str) -> str:
    value = _present(row, field)
    if not value.strip():
        raise ValueError(f"field {field!r} is empty. Fill it in, or name another field.")
    return value
