"""Event data as JSON text. Text that arrives as `Raw` is kept as it was written."""

import json
import math
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import accumulate, compress
from typing import Any
from uuid import UUID

import msgspec
from msgspec import Raw

from .errors import InvalidEventError
from .foreign import is_pydantic, plain
from .limits import MAX_JSON_DEPTH
from .steps import STEP_ITEMS, Steps, parts

BINARY = (bytes, bytearray, memoryview)
_KEPT = (*BINARY, Decimal, UUID, date, datetime, time, timedelta)

_encode = msgspec.json.Encoder(enc_hook=plain, decimal_format="number").encode
_decode = msgspec.json.Decoder().decode
split_array = msgspec.json.Decoder(list[Raw]).decode

_MAX_INTEGER_DIGITS = 10_000
_DEPTH_CHANGE = dict(zip(b"[{]},", (1, 1, -1, -1, 0), strict=True))
TOO_DEEP = f"data is nested more than {MAX_JSON_DEPTH} levels deep. Flatten it, or send bytes."


def encode_data(value: object) -> bytes:
    try:
        text = _encode(value)
    except RecursionError:
        raise InvalidEventError(TOO_DEEP) from None
    except (TypeError, ValueError, msgspec.EncodeError) as error:
        if "non-finite" in str(error):
            _refuse_non_finite(value)
        raise InvalidEventError(f"data cannot be sent: {error}.") from None
    # The encoder writes a float's NaN and infinity as null, which would lose them silently.
    if b"null" in text or b"NaN" in text or b"Infinity" in text:
        _refuse_non_finite(value)
    return text


def _refuse_non_finite(value: object) -> None:
    pending = [value]
    for item in pending:
        if isinstance(item, dict):
            pending += item.values()
        elif isinstance(item, list | tuple | set | frozenset):
            pending += item
        elif isinstance(item, float | Decimal):
            if not (math.isfinite(item) if isinstance(item, float) else item.is_finite()):
                raise InvalidEventError(f"JSON has no {item}. Use None or a string.")
        elif not (item is None or isinstance(item, (str, int, Raw, *_KEPT))):
            pending.append(as_builtins(item))


def as_builtins(value: object) -> Any:
    """With models as dicts. Times, decimals and the like stay what they are."""
    if isinstance(value, Raw):
        return decode_data(value)
    return msgspec.to_builtins(value, builtin_types=_KEPT, enc_hook=_fields)


def _fields(value: Any) -> object:
    if is_pydantic(type(value)):
        return value.model_dump()
    try:
        return plain(value)
    except TypeError:  # Only its model knows how to write it, such as a URL.
        return str(value)


def decode_data(text: bytes | Raw) -> Any:
    try:
        return _decode(text)
    except msgspec.DecodeError:
        # Valid JSON that the fast decoder refuses, such as 1e999, must not block a reader.
        return json.loads(bytes(text), parse_int=_parse_integer)


def _parse_integer(digits: str) -> int | Decimal:
    """Making an `int` takes time in the square of its length, so a huge one stays a `Decimal`."""
    number = Decimal(digits)
    return int(number) if len(digits) <= _MAX_INTEGER_DIGITS else number


def check_depth(text: bytes) -> Steps[None]:
    """Refuses JSON that a reader could not parse without running out of stack."""
    if text.count(b"[") + text.count(b"{") <= MAX_JSON_DEPTH:
        return
    depth = 0
    for brackets in _outside_strings(text, b"[]{}"):
        depths = list(accumulate(map(_DEPTH_CHANGE.__getitem__, brackets), initial=depth))
        if max(depths) > MAX_JSON_DEPTH:
            raise InvalidEventError(TOO_DEEP)
        depth = depths[-1]
        yield


def has_more_items(array: bytes, most: int) -> Steps[bool]:
    """Tells without splitting it, which takes forty times the memory of a list of digits."""
    depth = commas = 0
    for marks in _outside_strings(array, b"[]{},"):
        depths = list(accumulate(map(_DEPTH_CHANGE.__getitem__, marks), initial=depth))
        commas += list(compress(depths, map(ord(",").__eq__, marks))).count(1)
        if commas >= most:
            return True
        depth = depths[-1]
        yield
    return False


def _outside_strings(text: bytes, marks: bytes) -> Iterator[bytes]:
    """Those of `marks` that stand outside strings, some at a time."""
    others = bytes(set(range(256)).difference(marks + b'"'))
    structure = text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, others)
    in_string = 0
    for part in parts(structure, 16 * STEP_ITEMS):
        pieces = bytes(part).split(b'"')
        yield b"".join(pieces[in_string::2])
        in_string = (in_string + len(pieces) - 1) % 2
