"""The values that `--id-field` and its like name. Bad ones are a `ValueError`."""

from collections.abc import Iterable

import msgspec
from msgspec import Raw

Members = dict[str, Raw]

_decode_members = msgspec.json.Decoder(Members).decode
_decode_text = msgspec.json.Decoder(str).decode


def members(row: bytes | Raw) -> Members:
    """Nothing, unless `row` is an object."""
    try:
        return _decode_members(row)
    except msgspec.DecodeError:
        return {}


def find(row: Members, field: str) -> str | None:
    """The value as text, with a number as it was written. Null is empty, and missing is None."""
    value = _locate(row, field)
    if value is None:
        return None
    text = bytes(value)
    if text.startswith(b'"'):
        return _decode_text(text)
    if text.startswith((b"{", b"[")):
        raise ValueError(f"field {field!r} holds {text.decode():.40}. Name text or a number.")
    return "" if text == b"null" else text.decode()


def _locate(row: Members, field: str) -> Raw | None:
    if field in row:
        return row[field]
    for key, inner in row.items():
        if field.startswith(f"{key}."):
            value = _locate(members(inner), field[len(key) + 1 :])
            if value is not None:
                return value
    return None


def no_such_field(field: str, names: Iterable[str]) -> str:
    return f"there is no field {field!r}. The row has: {', '.join(names) or 'no fields':.300}."
