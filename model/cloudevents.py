"""Events in the CloudEvents 1.0 JSON format."""

import base64
import re
from typing import Any

import msgspec

from .data import BINARY
from .event import Event

_encode = msgspec.json.Encoder().encode
# JSON lets these stand unescaped in a string, but a terminal would obey them.
_CONTROLS = re.compile("[\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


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


def json_line(value: object) -> bytes:
    # In JSON, a line break can only be white space between tokens.
    line = _encode(value).replace(b"\n", b" ").replace(b"\r", b" ")
    if line.isascii() and b"\x7f" not in line:
        return line
    return _CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", line.decode()).encode()
