"""Events in the CloudEvents 1.0 JSON format."""

import base64
from typing import Any

import msgspec
from msgspec import Raw

from .data import BINARY, TOO_DEEP
from .errors import InvalidEventError
from .event import PLACEMENT, Event
from .printing import printed

_encode = msgspec.json.Encoder().encode
_decode_members = msgspec.json.Decoder(dict[str, Raw]).decode
_decode_scalar = msgspec.json.Decoder(str | bool | int | float | None).decode


def to_json(event: Event) -> bytes:
    """One line, that is safe to show on a terminal."""
    fields: dict[str, Any] = {
        "specversion": "1.0",
        "id": event.id,
        "source": event.source,
        "type": event.type,
        "time": event.time,
    }
    if event.subject is not None:
        fields["subject"] = event.subject
    if event.datacontenttype is not None:
        fields["datacontenttype"] = event.datacontenttype
    fields |= event.extensions
    fields["channel"], fields["cursor"], fields["origin"] = (
        event.channel,
        event.cursor,
        event.origin,
    )
    if isinstance(event.data, BINARY):
        fields["data_base64"] = base64.b64encode(event.data).decode()
    else:
        fields["data"] = event.data
    return json_line(fields)


def from_json(text: bytes | Raw) -> Event:
    """The event in one CloudEvents object. JSON data stays `Raw`, exactly as it was written.

    Null counts as absent, and `channel`, `cursor` and `origin` are discarded.
    """
    try:
        members = _decode_members(text)
    except RecursionError:
        raise InvalidEventError(TOO_DEEP) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidEventError(f"a CloudEvent must be a JSON object: {error}.") from None
    data = members.pop("data", None)
    attributes = {
        name: value
        for name, member in members.items()
        if name not in PLACEMENT and (value := _scalar(name, member)) is not None
    }
    if (version := _take_required(attributes, "specversion")) != "1.0":
        raise InvalidEventError(f"specversion is {version!r:.40}. Only 1.0 is understood.")
    return Event(
        data=_data(data, _take(attributes, "data_base64")),
        id=_take_required(attributes, "id"),
        source=_take_required(attributes, "source"),
        type=_take_required(attributes, "type"),
        subject=_take(attributes, "subject") or None,
        time=_take(attributes, "time"),
        datacontenttype=_take(attributes, "datacontenttype"),
        extensions=attributes,
    )


def _scalar(name: str, member: Raw) -> Any:
    try:
        return _decode_scalar(member)
    except (msgspec.DecodeError, UnicodeError):
        raise InvalidEventError(f"{name!r:.80} must be text, a number or a boolean.") from None


def _take(attributes: dict[str, Any], name: str) -> str | None:
    value = attributes.pop(name, None)
    if value is None or isinstance(value, str):
        return value
    raise InvalidEventError(f"{name} must be text. Put quotes around it.")


def _take_required(attributes: dict[str, Any], name: str) -> str:
    if value := _take(attributes, name):
        return value
    raise InvalidEventError(
        f"{name} is missing. A CloudEvent needs specversion, id, source and type."
    )


def _data(data: Raw | None, encoded: str | None) -> Raw | bytes | None:
    if encoded is None:
        return data
    if data is not None and bytes(data) != b"null":
        raise InvalidEventError("a CloudEvent has data or data_base64. Leave one of them out.")
    try:
        return base64.b64decode(encoded, validate=True)
    except ValueError as error:
        raise InvalidEventError(f"data_base64 is not Base64: {error}.") from None


def json_line(value: object) -> bytes:
    return printed(_encode(value))
