"""CURVE keys, written in letters and digits, with a checksum that catches a slip in copying."""

import base64
from dataclasses import dataclass, field
from typing import Self
from zlib import crc32

from ...model.errors import InvalidConfigError
from .layout import NodeDirectory, replace_file

KEY_BYTES = 32


def format_key(raw: bytes) -> str:
    return base64.b32encode(raw + crc32(raw).to_bytes(4)[:3]).decode().lower()


def parse_key(text: object) -> bytes:
    try:
        raw = base64.b32decode(str(text), casefold=True)[:KEY_BYTES]
    except ValueError:
        raw = b""
    if len(raw) != KEY_BYTES or format_key(raw) != str(text).lower():
        raise ValueError(f"{text!r:.80} is not a key. Copy the whole output of `tidelog key`")
    return raw


@dataclass(frozen=True, slots=True)
class KeyPair:
    public: bytes
    secret: bytes = field(repr=False)

    @classmethod
    def generate(cls) -> Self:
        import zmq
        from zmq.utils import z85

        public, secret = zmq.curve_keypair()
        return cls(z85.decode(public), z85.decode(secret))

    @classmethod
    def of(cls, secret: bytes) -> Self:
        import zmq
        from zmq.utils import z85

        return cls(z85.decode(zmq.curve_public(z85.encode(secret))), secret)


def load_keys(directory: NodeDirectory) -> KeyPair:
    try:
        public, secret = map(parse_key, directory.key_file.read_text().split())
    except FileNotFoundError:
        problem = "is missing"
    except OSError as error:
        problem = f"cannot be read ({error.strerror})"
    except ValueError:
        problem = "is damaged"
    else:
        return KeyPair(public, secret)
    raise InvalidConfigError(
        f"key: {directory.key_file} {problem}. "
        "Restore it, or run `tidelog key --new` and give the new key to every peer."
    )


def replace_keys(directory: NodeDirectory) -> KeyPair:
    keys = KeyPair.generate()
    with directory.editing():
        return _store(directory, keys)


def _store(directory: NodeDirectory, keys: KeyPair) -> KeyPair:
    text = f"{format_key(keys.public)}\n{format_key(keys.secret)}\n"
    replace_file(directory.key_file, text.encode())
    return keys


def ensure_keys(directory: NodeDirectory) -> KeyPair:
    """A node that has run before is known by its key, so that is never replaced unasked."""
    if not directory.key_file.exists():
        keys = KeyPair.generate()
        with directory.editing():
            if not directory.key_file.exists() and not directory.has_journal():
                return _store(directory, keys)
    return load_keys(directory)
