"""Event data as Python's own values, from JSON text or from a model."""

import json
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgspec
from msgspec import Raw

from .foreign import is_pydantic, plain

BINARY = (bytes, bytearray, memoryview)
KEPT_TYPES = (*BINARY, Decimal, UUID, date, datetime, time, timedelta)

_decode = msgspec.json.Decoder().decode
split_array = msgspec.json.Decoder(list[Raw]).decode

_MAX_INTEGER_DIGITS = 10_000


def as_builtins(value: object) -> Any:
    """With models as dicts. Times, decimals and the like stay what they are."""
    if isinstance(value, Raw):
        return decode_data(value)
    return msgspec.to_builtins(value, builtin_types=KEPT_TYPES, enc_hook=_fields)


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
