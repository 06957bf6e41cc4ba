"""The CloudEvents HTTP binding, in binary, structured and batch mode, and plain bodies."""

import re
from collections.abc import Mapping
from urllib.parse import unquote

import msgspec
from msgspec import Raw, Struct

from ...model.cloudevents import STRUCTURED, data_of, from_json, media_type
from ...model.data import split_array
from ...model.errors import InvalidEventError, TooLargeError, UnsupportedError
from ...model.event import DEFAULT_TYPE, PLACEMENT, Event, Extensions
from ...model.limits import MAX_BATCH_IDS
from ...model.nesting import TOO_DEEP
from .parameters import EXTENSION

_BATCH = "application/cloudevents-batch+json"
_QUOTED = re.compile(r'"((?:[^"\\]|\\.)*)"')
_SELF_EVIDENT = ("", "application/json", "text/plain")
"""Content types that say no more than the data does."""
PLAIN_PARAMETERS = ("id", "source", "type", "subject", "time")


class _Envelope(Struct, gc=False):
    """What every member of a batch has. A body cannot hold millions of members this long."""

    specversion: Raw
    id: Raw
    source: Raw
    type: Raw


_decode_envelopes = msgspec.json.Decoder(list[_Envelope]).decode


def is_structured(headers: Mapping[str, str]) -> bool:
    """Whether the body is taken apart, rather than stored as it is."""
    return media_type(headers.get("content-type", "")) in (STRUCTURED, _BATCH)


def parse_request(
    headers: Mapping[str, str], query: Mapping[str, str], body: bytes
) -> Event | list[Event]:
    """A list only for batch mode. Header names must be in lower case."""
    if (encoding := headers.get("content-encoding", "identity")).lower() != "identity":
        raise UnsupportedError(f"Content-Encoding {encoding!r:.40} is not understood. Send none.")
    content_type = headers.get("content-type", "")
    media = media_type(content_type)
    is_binary_mode = any(name.startswith("ce-") for name in headers)
    given = [name for name in query if name in PLAIN_PARAMETERS or name.startswith(EXTENSION)]
    if given and (is_binary_mode or media.startswith("application/cloudevents")):
        raise InvalidEventError(
            f"a CloudEvent has its own {', '.join(given):.200}. Set that there."
        )
    if media == STRUCTURED:
        return from_json(body)
    if media == _BATCH:
        return list(map(from_json, _members(body)))
    if media.startswith("application/cloudevents"):
        raise UnsupportedError(f"{media} is not understood. Send {STRUCTURED}.")
    if is_binary_mode:
        event = _from_headers(headers)
        event.data, event.datacontenttype = data_of(content_type, body), content_type or None
        return event
    # Without a word from its user, curl calls every body a form.
    is_form = media == "application/x-www-form-urlencoded"
    data = data_of("" if is_form else content_type, body)
    is_telling = isinstance(data, bytes) or not (is_form or media in _SELF_EVIDENT)
    kind = content_type if content_type and is_telling else None
    id, source, type, subject, time = map(query.get, PLAIN_PARAMETERS)
    type = DEFAULT_TYPE if type is None else type
    return Event(data, id, source, type, subject, time, kind, _extensions(query))


def _extensions(query: Mapping[str, str]) -> Extensions:
    extensions: Extensions = {
        name.removeprefix(EXTENSION): query[name] for name in query if name.startswith(EXTENSION)
    }
    for name in PLACEMENT:
        if name in extensions:
            raise InvalidEventError(f"the node sets the extension {name}. Choose another name.")
    return extensions


def _members(body: bytes) -> list[Raw]:
    try:
        if len(_decode_envelopes(body)) > MAX_BATCH_IDS:
            raise TooLargeError(f"a batch holds at most {MAX_BATCH_IDS:,} events. Send fewer.")
        return split_array(body)
    except RecursionError:
        raise InvalidEventError(TOO_DEEP) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidEventError(f"a batch must be a JSON array of CloudEvents: {error}.") from None


def _from_headers(headers: Mapping[str, str]) -> Event:
    try:
        attributes = {
            name.removeprefix("ce-"): _header_value(value)
            for name, value in headers.items()
            if name.startswith("ce-")
        }
    except UnicodeError:
        raise InvalidEventError("a ce- header is not percent-encoded UTF-8.") from None
    if attributes.keys() & {"data", "data_base64"}:
        raise InvalidEventError("in binary mode, the data is the body.")
    if "datacontenttype" in attributes:
        raise InvalidEventError("in binary mode, datacontenttype is the Content-Type header.")
    return from_json(msgspec.json.encode(attributes))


def _header_value(value: str) -> str:
    if quoted := _QUOTED.fullmatch(value):
        value = re.sub(r"\\(.)", r"\1", quoted[1])
    return unquote(value.encode("latin-1").decode(), errors="strict")
