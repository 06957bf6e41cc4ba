"""What a payload must be before it is stored, so that every reader can decode it."""

import re
from collections.abc import Sequence
from datetime import date
from itertools import chain, cycle

import msgspec
from msgspec import Raw

from .batch import Batch
from .columns import (
    MALFORMED,
    NO_EXTENSIONS,
    NodePayload,
    check_codec,
    decode_extensions,
    decode_node_payload,
)
from .data import split_array
from .errors import InvalidEventError, TooLargeError
from .event import PLACEMENT
from .filter import check_channel
from .limits import (
    MAX_ATTRIBUTE_LENGTH,
    MAX_BATCH_BYTES,
    MAX_BATCH_EVENTS,
    MAX_BATCH_EXTENSIONS,
    MAX_BATCH_IDS,
    MAX_EXTRAS_BYTES,
    MAX_JSON_DEPTH,
    MAX_NAME_LENGTH,
    MAX_NUMBER,
)
from .nesting import TOO_DEEP, check_depth, has_more_items
from .payload import ABSENT
from .steps import STEP_BYTES, STEP_ITEMS, Steps, parts
from .units import format_size

_MISCOUNTED = "the batch does not hold the events that it announces."
_SMALL_BYTES = 4096
_MANY_ITEMS = 2 * MAX_BATCH_EVENTS
_DATE = r"(\d{4}-\d\d-\d\d)"
_HOUR_AND_MINUTE = r"(?:[01]\d|2[0-3]):[0-5]\d"
_CLOCK = rf"[Tt]{_HOUR_AND_MINUTE}:(?:[0-5]\d|60)(?:\.\d+|)(?:[Zz]|[+-]{_HOUR_AND_MINUTE})"
_TIME = re.compile(_DATE + _CLOCK, re.ASCII)
_TIMES_OF_ONE_DAY = re.compile(rf"{_DATE}{_CLOCK}(?: \1{_CLOCK})*", re.ASCII)
_EXTENSION_NAME = re.compile(rf"[a-z0-9]{{1,{MAX_NAME_LENGTH}}}")
_ATTRIBUTES = ("specversion", "id", "source", "type", "subject", "time", "datacontenttype", "data")


def check_size(encoded: bytes, count: int, max_batch_size: int) -> None:
    if len(encoded) > max_batch_size or count > MAX_BATCH_EVENTS:
        raise TooLargeError(
            f"{count:,} events of {format_size(len(encoded))} in all are more than one batch holds "
            f"({MAX_BATCH_EVENTS:,} events, max_batch_size {format_size(max_batch_size)}). "
            "Publish less at a time."
        )


def check_payload(
    encoded: bytes, count: int, max_event_size: int, most_extensions: int = MAX_NUMBER
) -> Steps[NodePayload]:
    """Decodes `encoded`, which must hold `count` well-formed events. Call `check_size` first."""
    payload = _decode(encoded)
    if count > MAX_BATCH_IDS and payload.id != ABSENT:
        raise TooLargeError(f"a batch with given ids holds at most {MAX_BATCH_IDS:,} events.")
    is_large = len(encoded) > _SMALL_BYTES
    if is_large:
        yield
    is_long = len(payload.data) > _MANY_ITEMS and payload.data.count(b",") > _MANY_ITEMS
    if is_long and (yield from has_more_items(payload.data, count)):
        raise InvalidEventError(_MISCOUNTED)
    data = _split_data(payload)
    if count < 1 or len(data) != count or not {*map(len, payload.columns())} <= {1, count}:
        raise InvalidEventError(_MISCOUNTED)
    if len(encoded) > max_event_size:
        yield from _check_sizes(payload, data, max_event_size)
    if max(map(len, data)) > 2 * MAX_JSON_DEPTH:
        for texts in parts(data, STEP_ITEMS // 10):
            for text in texts:
                yield from check_depth(bytes(text))
            yield
    for times in parts(payload.time):
        _check_times(times)
        if is_large:
            yield
    if payload.extensions != NO_EXTENSIONS:
        yield from _check_extensions(payload.extensions, count, most_extensions)
    return payload


def check_batch(batch: Batch) -> Steps[NodePayload]:
    """Checks a peer's batch against the protocol's limits. Local settings play no part."""
    check_codec(batch)
    check_channel(batch.channel)
    if (
        not 0 < batch.first < MAX_NUMBER - batch.count
        or not 0 < len(batch.origin_name) <= MAX_NAME_LENGTH
    ):
        raise InvalidEventError("the batch has no valid origin or number.")
    if batch.size > len(batch.payload) + MAX_EXTRAS_BYTES:
        raise TooLargeError("the batch's optional fields are too large.")
    check_size(batch.payload, batch.count, MAX_BATCH_BYTES)
    return (yield from check_payload(batch.payload, batch.count, MAX_BATCH_BYTES))


def _decode(encoded: bytes) -> NodePayload:
    try:
        return decode_node_payload(encoded)
    except MALFORMED as error:
        place = re.search(r"`\$\[(\d+)\]\[", str(error))
        if place is None:
            raise InvalidEventError(f"the batch is malformed: {error}.") from None
        attribute = NodePayload.__struct_fields__[int(place[1])]
        raise InvalidEventError(
            f"{attribute} must be text of 1 to {MAX_ATTRIBUTE_LENGTH} characters."
        ) from None


def _split_data(payload: NodePayload) -> list[Raw]:
    try:
        if not payload.data.isascii():
            payload.data.decode()
        return split_array(payload.data)
    except RecursionError:
        raise InvalidEventError(TOO_DEEP) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidEventError(f"data is not valid JSON: {error}.") from None


def _check_sizes(payload: NodePayload, data: list[Raw], limit: int) -> Steps[None]:
    binaries, extensions = cycle(payload.binary), cycle(payload.extensions)
    for texts in parts(data):
        sizes = map(len, texts)
        if payload.binary != ABSENT or payload.extensions != NO_EXTENSIONS:
            sizes = map(_event_size, texts, binaries, extensions)
        if (size := max(sizes)) > limit:
            raise TooLargeError(
                f"an event of {size:,} bytes is over max_event_size ({format_size(limit)}). "
                "Send less, or raise the setting."
            )
        yield


def _event_size(text: Raw, binary: bytes | None, extensions: Raw) -> int:
    size = len(text if binary is None else binary)
    return size + len(extensions) if extensions != NO_EXTENSIONS[0] else size


def _check_times(times: Sequence[str]) -> None:
    # Where all are well formed, only their dates can be wrong, and one of each is enough.
    if len(times) > 1:
        joined = " ".join(times)
        if joined.count(" ") < len(times) and _TIMES_OF_ONE_DAY.fullmatch(joined):
            times = times[:1]
        elif all(map(_TIME.fullmatch, times)):
            times = list({time[:10]: time for time in times}.values())
    for time in times:
        _check_time(time)


def _check_time(time: str) -> None:
    try:
        match = _TIME.fullmatch(time)
        date.fromisoformat(match[1] if match else "")
    except ValueError:
        raise InvalidEventError(
            f"time {time!r:.80} is not RFC 3339. Write it like 2026-03-01T12:00:00Z."
        ) from None


def _check_extensions(column: Sequence[Raw], count: int, most: int) -> Steps[None]:
    checked: set[str] = set()
    per_step = max(1, len(column) * STEP_BYTES // sum(map(len, column)))
    for part in parts(column, min(per_step, STEP_ITEMS)):
        if max(map(len, part)) > most and max(map(_map_length, part)) > most:
            raise TooLargeError(f"an event has at most {most:,} extensions.")
        try:
            given = list(filter(None, map(decode_extensions, part)))
        except MALFORMED:
            raise InvalidEventError(
                "an extension must be text, a finite number or a boolean."
            ) from None
        names = set(chain.from_iterable(given))
        if len(column) < count and len(names) * count > MAX_BATCH_EXTENSIONS:
            raise TooLargeError(f"a batch holds at most {MAX_BATCH_EXTENSIONS:,} extensions.")
        for new in parts(list(names - checked)):
            for name in new:
                _check_extension_name(name)
            yield
        checked = names
        yield


def _map_length(encoded: Raw) -> int:
    """What MessagePack's header says, or 0 for a map so short that it has none of its own."""
    header = bytes(memoryview(encoded)[:5])
    return int.from_bytes(header[1 : {0xDE: 3, 0xDF: 5}.get(header[0], 1)])


def _check_extension_name(name: str) -> None:
    if not _EXTENSION_NAME.fullmatch(name) or name in _ATTRIBUTES or name in PLACEMENT:
        raise InvalidEventError(
            f"{name!r:.80} cannot name an extension. "
            "Use lower-case letters and digits, and no attribute's name."
        )
