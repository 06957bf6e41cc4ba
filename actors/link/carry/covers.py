"""A cover as it comes out of a file, and the channels that it can speak of."""

from collections.abc import Callable
from functools import lru_cache

import msgspec

from ....model.columns import MALFORMED
from ....model.errors import UnsupportedError
from ....model.filter import is_name, matches_any
from ....transport.messages.carrying import Cover

_decode = msgspec.msgpack.Decoder(Cover).decode


def decode_cover(encoded: bytes) -> Cover:
    try:
        return _decode(encoded)
    except MALFORMED as error:
        raise UnsupportedError(f"its cover is malformed: {error!s:.200}.") from None


def granted(*sides: tuple[str, ...]) -> Callable[[str], bool]:
    """Whether a channel matches a pattern of each side."""
    return lru_cache(4096)(
        lambda name: is_name(name) and all(matches_any(side, name) for side in sides)
    )
