"""The CloudEvents HTTP binding, in binary, structured and batch mode, and plain bodies."""

from collections.abc import Mapping
from urllib.parse import unquote

import msgspec
from msgspec import Raw

from ...model.cloudevents import from_json
from ...model.data import TOO_DEEP, split_array
from ...model.errors import InvalidEventError, UnsupportedError
from ...model.event import DEFAULT_TYPE, Event

_STRUCTURED = "application/cloudevents+json"
_BATCH = "application/cloudevents-batch+json"
PLAIN_PARAMETERS = ("id", "source", "type", "subject", "time")


def parse_request(
    headers: Mapping[str, str], query: Mapping[str, str], body: bytes
) -> Event | list[Event]:
    """A list only for batch mode. Header names must be in lower case."""
    content_type = headers.get("content-type")
    media = (content_type or "").partition(";")[0].strip().lower()
    is_binary_mode = any(name.startswith("ce-") for name in headers)
    given = {name: query[name] for name in PLAIN_PARAMETERS if name in query}
    if given and (is_binary_mode or media.startswith("application/cloudevents")):
        raise InvalidEventError(f"a CloudEvent has its own {', '.join(given)}. Set that there.")
    if media == _STRUCTURED:
        return from_json(body)
    if media == _BATCH:
        return list(map(from_json, _members(body)))
    if media.startswith("application/cloudevents"):
        raise UnsupportedError(f"{media} is not understood. Send {_STRUCTURED}.")
    if is_binary_mode:
        event = _from_headers(headers)
        event.data, event.datacontenttype = _data(media, body), content_type
        return event
    # Without a word from its user, curl calls every body a form.
    data = _data("" if media == "application/x-www-form-urlencoded" else media, body)
    kind = content_type if isinstance(data, bytes) else None
    id, source, type, subject, time = map(given.get, PLAIN_PARAMETERS)
    return Event(data, id, source, DEFAULT_TYPE if type is None else type, subject, time, kind)


def _members(body: bytes) -> list[Raw]:
    try:
        return split_array(body)
    except RecursionError:
        raise InvalidEventError(TOO_DEEP) from None
    except msgspec.DecodeError as error:
        raise InvalidEventError(f"a batch must be a JSON array: {error}.") from None


def _from_headers(headers: Mapping[str, str]) -> Event:
    try:
        attributes = {
            name.removeprefix("ce-"): unquote(value.encode("latin-1").decode(), errors="strict")
            for name, value in headers.items()
            if name.startswith("ce-")
        }
    except UnicodeError:
        raise InvalidEventError("a ce- header is not percent-encoded UTF-8.") from None
    if attributes.keys() & {"data", "data_base64"}:
        raise InvalidEventError("in binary mode, the data is the body.")
    return from_json(msgspec.json.encode(attributes))


def _data(media: str, body: bytes) -> Raw | str | bytes | None:
    is_json = media.endswith(("/json", "+json"))
    if not body and (is_json or not media):
        return None
    if is_json or not media:
        try:
            return msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"), type=Raw)
        except RecursionError:
            raise InvalidEventError(TOO_DEEP) from None
        except msgspec.DecodeError as error:
            if is_json:
                raise InvalidEventError(f"the body is not JSON: {error}.") from None
    try:
        return body.decode() if media.startswith("text/") or not media else body
    except UnicodeError:
        return body
