"""Events in the CloudEvents 1.0 JSON format, and their data as the body of a message."""

import base64
import re
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw

from .conformance import conform
from .data import BINARY
from .errors import InvalidEventError
from .event import PLACEMENT, Event
from .nesting import TOO_DEEP
from .printing import printed

STRUCTURED = "application/cloudevents+json"

_JSON = ("/json", "+json")
_CHARSET = re.compile(r""";\s*charset="?([^";\s]*)""", re.IGNORECASE)
_encode = msgspec.json.Encoder().encode
_decode_members = msgspec.json.Decoder(dict[str, Raw]).decode
_decode_scalar = msgspec.json.Decoder(str | bool | int | float | None).decode


def attributes_of(event: Event) -> dict[str, Any]:
    """As the specification allows them."""
    attributes: dict[str, Any] = {
        "specversion": "1.0",
        "id": event.id,
        "source": event.source,
        "type": event.type,
        "time": event.time,
    }
    if event.subject is not None:
        attributes["subject"] = event.subject
    if event.datacontenttype is not None:
        attributes["datacontenttype"] = event.datacontenttype
    attributes |= event.extensions
    attributes |= {"channel": event.channel, "cursor": event.cursor, "origin": event.origin}
    return conform(attributes)


def to_json(event: Event) -> bytes:
    """One line, that is safe to show on a terminal."""
    fields = attributes_of(event)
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


def media_type(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


def data_of(content_type: str, body: bytes) -> Raw | str | bytes | None:
    """JSON or text where the body is that for certain. Otherwise its bytes, untouched."""
    media, charset = media_type(content_type), _CHARSET.search(content_type)
    is_json = media.endswith(_JSON)
    if not body and (is_json or not media):
        return None
    if is_json or not media:
        try:
            return msgspec.json.decode(body.decode("utf-8-sig").encode(), type=Raw)
        except RecursionError:
            raise InvalidEventError(TOO_DEEP) from None
        except (msgspec.DecodeError, UnicodeError) as error:
            if is_json:
                raise InvalidEventError(f"the body is not JSON: {error}.") from None
    is_utf8 = not charset or charset[1].lower() in ("utf-8", "utf8", "us-ascii")
    try:
        return body.decode() if is_utf8 and (media.startswith("text/") or not media) else body
    except UnicodeError:
        return body


def body_of(event: Event) -> tuple[str, bytes]:
    """The content type and body that `data_of` reads back. Text goes without quotes."""
    given = event.datacontenttype
    if isinstance(event.data, BINARY):
        return given or "application/octet-stream", bytes(event.data)
    text = _encode(event.data)
    if text.startswith(b'"') and not media_type(given or "").endswith(_JSON):
        with suppress(msgspec.DecodeError):  # Half a surrogate pair has no UTF-8.
            return given or "text/plain", msgspec.json.decode(text, type=str).encode()
    return given or "application/json", b"" if text == b"null" else text


def json_line(value: object) -> bytes:
    return printed(_encode(value))
