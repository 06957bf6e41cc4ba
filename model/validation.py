"""What a payload must be before it is stored, so that every reader can decode it."""

import math
import re
from datetime import date

import msgspec

from .batch import PLAIN, Batch
from .data import TOO_DEEP, check_depth, split_array
from .errors import InvalidEventError, TooLargeError, UnsupportedError
from .event import PLACEMENT, Extensions
from .filter import check_channel
from .limits import (
    MAX_ATTRIBUTE_LENGTH,
    MAX_BATCH_BYTES,
    MAX_BATCH_EVENTS,
    MAX_BATCH_IDS,
    MAX_EXTRAS_BYTES,
    MAX_JSON_DEPTH,
    MAX_NAME_LENGTH,
    MAX_NUMBER,
)
from .payload import ABSENT, Payload, decode_payload, each
from .units import format_size

_TIME = re.compile(
    r"(\d{4}-\d\d-\d\d)[Tt]([01]\d|2[0-3]):[0-5]\d:([0-5]\d|60)(\.\d+)?"
    r"([Zz]|[+-]([01]\d|2[0-3]):[0-5]\d)",
    re.ASCII,
)
_EXTENSION_NAME = re.compile(rf"[a-z0-9]{{1,{MAX_NAME_LENGTH}}}")
_ATTRIBUTES = ("specversion", "id", "source", "type", "subject", "time", "datacontenttype", "data")


def check_payload(encoded: bytes, count: int, max_event_size: int, max_batch_size: int) -> Payload:
    """Decodes `encoded`, which must hold `count` well-formed events within the limits."""
    if len(encoded) > max_batch_size or count > MAX_BATCH_EVENTS:
        raise TooLargeError(
            f"{count:,} events of {format_size(len(encoded))} in all are more than one batch holds "
            f"({MAX_BATCH_EVENTS:,} events, max_batch_size {format_size(max_batch_size)}). "
            "Publish less at a time."
        )
    payload = _decode(encoded)
    if count > MAX_BATCH_IDS and payload.id != ABSENT:
        raise TooLargeError(f"a batch with given ids holds at most {MAX_BATCH_IDS:,} events.")
    try:
        if not payload.data.isascii():
            payload.data.decode()
        data = split_array(payload.data)
    except RecursionError:
        raise InvalidEventError(TOO_DEEP) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidEventError(f"data is not valid JSON: {error}.") from None
    if count < 1 or len(data) != count or not {*map(len, payload.columns())} <= {1, count}:
        raise InvalidEventError(f"the batch does not hold the {count} events that it announces.")
    if max(map(len, data)) > 2 * MAX_JSON_DEPTH:
        for text in data:
            check_depth(bytes(text))
    if len(encoded) > max_event_size:
        _check_sizes(payload, data, max_event_size)
    for time in set(payload.time):
        _check_time(time)
    for extensions in payload.extensions:
        if extensions:
            _check_extensions(extensions)
    return payload


def check_batch(batch: Batch) -> None:
    """Checks a peer's batch against the protocol's limits. Local settings play no part."""
    if batch.codec != PLAIN:
        raise UnsupportedError(f"the batch has codec {batch.codec}. Upgrade this node.")
    check_channel(batch.channel)
    if (
        not 0 < batch.first < MAX_NUMBER - batch.count
        or not 0 < len(batch.origin_name) <= MAX_NAME_LENGTH
    ):
        raise InvalidEventError("the batch has no valid origin or number.")
    if batch.size > len(batch.payload) + MAX_EXTRAS_BYTES:
        raise TooLargeError("the batch's optional fields are too large.")
    check_payload(batch.payload, batch.count, MAX_BATCH_BYTES, MAX_BATCH_BYTES)


def _decode(encoded: bytes) -> Payload:
    try:
        return decode_payload(encoded)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        place = re.search(r"`\$\[(\d+)\]\[", str(error))
        if place is None:
            raise InvalidEventError(f"the batch is malformed: {error}.") from None
        attribute = Payload.__struct_fields__[int(place[1])]
        if attribute == "extensions":
            raise InvalidEventError("an extension must be text, a number or a boolean.") from None
        raise InvalidEventError(
            f"{attribute} must be text of 1 to {MAX_ATTRIBUTE_LENGTH} characters."
        ) from None


def _check_sizes(payload: Payload, data: list[msgspec.Raw], limit: int) -> None:
    sizes = list(map(len, data))
    if payload.binary != ABSENT or payload.extensions != ABSENT:
        extras = zip(each(payload.binary, len(data)), each(payload.extensions, len(data)))
        for offset, (binary, extensions) in enumerate(extras):
            if binary is not None:
                sizes[offset] = len(binary)
            if extensions:
                sizes[offset] += len(msgspec.msgpack.encode(extensions))
    if max(sizes) > limit:
        raise TooLargeError(
            f"an event of {max(sizes):,} bytes is over max_event_size ({format_size(limit)}). "
            "Send less, or raise the setting."
        )


def _check_time(time: str) -> None:
    try:
        match = _TIME.fullmatch(time)
        date.fromisoformat(match[1] if match else "")
    except ValueError:
        raise InvalidEventError(
            f"time {time!r:.80} is not RFC 3339. Write it like 2026-03-01T12:00:00Z."
        ) from None


def _check_extensions(extensions: Extensions) -> None:
    for name, value in extensions.items():
        if not _EXTENSION_NAME.fullmatch(name) or name in _ATTRIBUTES or name in PLACEMENT:
            raise InvalidEventError(
                f"{name!r:.80} cannot name an extension. "
                "Use lower-case letters and digits, and no attribute's name."
            )
        if isinstance(value, float) and not math.isfinite(value):
            raise InvalidEventError(f"extension {name} is {value}, which JSON cannot hold.")
