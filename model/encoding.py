"""Event data to JSON text. Text that arrives as `Raw` is kept as it was written."""

import math
from decimal import Decimal

import msgspec
from msgspec import Raw

from .data import KEPT_TYPES, as_builtins
from .errors import InvalidEventError
from .foreign import plain
from .nesting import TOO_DEEP

_encode = msgspec.json.Encoder(enc_hook=plain, decimal_format="number").encode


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
        elif not (item is None or isinstance(item, (str, int, Raw, *KEPT_TYPES))):
            pending.append(as_builtins(item))
