"""Messages cross the network in small frames.

Every frame that arrives is a sign of life, so a large batch on a slow link is not taken for a dead
connection. None is more than half of what came before it, so on any link that takes no longer
than the wait so far. Frames also let a socket's limit on them bound its memory.
"""

from ...model.limits import KIB, MAX_MESSAGE_BYTES
from ..messages.envelope import UnreadableError

FIRST_BYTES, FRAGMENT_BYTES = 2 * KIB, 32 * KIB
_LAST, _MORE = b"\0", b"\1"
SIGN_OF_LIFE = _MORE
"""Adds nothing to any message. It tells a client that its request is still arriving."""


def split(message: bytes) -> list[bytes]:
    fragments, start = [], 0
    while start < len(message):
        fragments.append(fragment_at(message, start))
        start += len(fragments[-1]) - 1
    return fragments


def fragment_at(message: bytes, start: int) -> bytes:
    end = start + min(max(start // 2, FIRST_BYTES), FRAGMENT_BYTES)
    return (_MORE if end < len(message) else _LAST) + message[start:end]


def is_last(fragment: bytes) -> bool:
    return fragment[:1] != _MORE


class Joiner:
    """Puts one connection's messages together again."""

    def __init__(self) -> None:
        self._message = bytearray()

    def add(self, fragment: bytes) -> bytes | None:
        self._message += fragment[1:]
        if len(self._message) > MAX_MESSAGE_BYTES:
            self._message.clear()
            raise UnreadableError("a message is larger than the protocol allows.", 0)
        if not is_last(fragment):
            return None
        message, self._message = bytes(self._message), bytearray()
        return message
