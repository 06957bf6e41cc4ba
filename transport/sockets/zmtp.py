"""ZeroMQ's wire protocol, as much of it as a local connection needs. No I/O.

This is ZMTP 3.0 with the NULL mechanism, between a DEALER and a ROUTER, with one frame to a
message. Either side may be libzmq.
"""

import struct

from ...model.limits import MAX_MESSAGE_BYTES

_MORE, _LONG, _COMMAND = 1, 2, 4
_SHORT_HEADER, _LONG_HEADER = struct.Struct(">BB"), struct.Struct(">BQ")
_GREETING = (b"\xff" + bytes(8) + b"\x7f\x03\x00NULL").ljust(64, b"\0")


def _handshake(socket_type: bytes) -> bytes:
    ready = b"\x05READY\x0bSocket-Type" + len(socket_type).to_bytes(4) + socket_type
    return _GREETING + _SHORT_HEADER.pack(_COMMAND, len(ready)) + ready


DEALER_HANDSHAKE, ROUTER_HANDSHAKE = _handshake(b"DEALER"), _handshake(b"ROUTER")


def header(message: bytes) -> bytes:
    return _LONG_HEADER.pack(_LONG, len(message))


def framed(message: bytes) -> bytes:
    return header(message) + message


class Unframer:
    """Cuts what arrives on one connection into messages."""

    def __init__(self) -> None:
        self.is_ready = False
        """Whether the other side's handshake has arrived."""
        self.awaited = 0
        """The size of the message that has begun to arrive, if one has."""
        self._buffer = bytearray()
        self._is_greeted = self._in_message = False

    def add(self, data: bytes) -> list[bytes]:
        """Raises `ValueError` if the connection cannot go on."""
        buffer = self._buffer
        if self.is_ready and not (buffer or self._in_message) and len(data) >= _LONG_HEADER.size:
            layout = _LONG_HEADER if data[0] == _LONG else _SHORT_HEADER
            flags, size = layout.unpack_from(data)
            if not flags & ~_LONG and size == len(data) - layout.size <= MAX_MESSAGE_BYTES:
                return [data[layout.size :]]  # Nearly every read is one whole message.
        messages: list[bytes] = []
        buffer += data
        if not (self._is_greeted or self._take_greeting()):
            return messages
        self.awaited = 0
        while buffer:
            layout = _LONG_HEADER if buffer[0] & _LONG else _SHORT_HEADER
            if len(buffer) < layout.size:
                break
            flags, size = layout.unpack_from(buffer)
            if size > MAX_MESSAGE_BYTES:
                raise ValueError("a message is larger than the protocol allows")
            if len(buffer) < (end := layout.size + size):
                self.awaited = size
                break
            if flags & _COMMAND:
                self.is_ready = True
            else:
                if not self._in_message:  # Any frame after a message's first is not ours.
                    messages.append(bytes(memoryview(buffer)[layout.size : end]))
                self._in_message = bool(flags & _MORE)
            del buffer[:end]
        return messages

    def _take_greeting(self) -> bool:
        if self._buffer[:1] != _GREETING[:1]:
            raise ValueError("the other side does not speak ZMTP")
        if len(self._buffer) >= len(_GREETING):
            del self._buffer[: len(_GREETING)]
            self._is_greeted = True
        return self._is_greeted
