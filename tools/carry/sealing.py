"""The bytes of a carried file: a header in the clear, and then sealed records.

Only the two nodes that the header names can open a record, or make one. A record opens only in its
own place, in its own parcel and direction. So whatever happens to the files, a reader gets the
parcel's first records, unchanged and in order, and no others.
"""

import struct
from dataclasses import dataclass
from hashlib import blake2b
from typing import BinaryIO, Self
from zlib import crc32

from nacl.exceptions import CryptoError
from nacl.public import Box, PrivateKey, PublicKey
from nacl.secret import Aead

from ...model.limits import MAX_MESSAGE_BYTES
from ...transport.directory.keys import KeyPair

FORMAT = 1
ID_BYTES = 16

_MAGIC = b"TIDECARY"
_FIELDS = struct.Struct(f"<8sI32s32s{ID_BYTES}sI")
_NUMBER = struct.Struct("<I")
HEADER_BYTES = _FIELDS.size + _NUMBER.size


class DamagedError(Exception):
    """The message completes a sentence about the file."""


@dataclass(frozen=True, slots=True)
class Label:
    """What all files of one parcel have in their headers."""

    sender: bytes
    receiver: bytes
    id: bytes

    def header(self, number: int) -> bytes:
        fields = _FIELDS.pack(_MAGIC, FORMAT, self.sender, self.receiver, self.id, number)
        return fields + _NUMBER.pack(crc32(fields))

    @classmethod
    def parse(cls, header: bytes) -> tuple[Self, int, int]:
        """Also gives the file's number and its format. Every format has this same header."""
        fields, checksum = header[: _FIELDS.size], header[_FIELDS.size :]
        if not header.startswith(_MAGIC) or checksum != _NUMBER.pack(crc32(fields)):
            raise DamagedError("is damaged, or was not written by `tidelog sync`")
        _, format, sender, receiver, id, number = _FIELDS.unpack(fields)
        return cls(sender, receiver, id), number, format


class Seal:
    """Of one parcel, at either end."""

    def __init__(self, label: Label, keys: KeyPair) -> None:
        other = label.receiver if label.sender == keys.public else label.sender
        shared = Box(PrivateKey(keys.secret), PublicKey(other)).shared_key()
        self._aead = Aead(blake2b(label.header(0), key=shared, digest_size=32).digest())

    def close(self, index: int, content: bytes) -> bytes:
        """The nonce is random, since a record that did not fit is replaced with another."""
        sealed = self._aead.encrypt(content, _NUMBER.pack(index))
        return _NUMBER.pack(len(sealed)) + sealed

    def open(self, index: int, file: BinaryIO) -> bytes | None:
        """The file's next record, or None at its end."""
        if not (prefix := file.read(_NUMBER.size)):
            return None
        size = int.from_bytes(prefix, "little")
        if size > MAX_MESSAGE_BYTES:
            raise DamagedError("is damaged")
        if len(prefix) < _NUMBER.size or len(sealed := file.read(size)) < size:
            raise DamagedError("is cut short")
        try:
            return self._aead.decrypt(sealed, _NUMBER.pack(index))
        except CryptoError:
            raise DamagedError("is damaged") from None
