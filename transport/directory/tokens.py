"""An invitation as its holder has it: one word of letters and digits, with a checksum."""

import base64
from contextlib import suppress
from dataclasses import dataclass
from typing import Self
from zlib import crc32

from ...model.errors import InvalidConfigError
from ...model.settings import split_address
from .keys import KEY_BYTES, KeyPair

MAX_TOKEN_BYTES = 4096
_PREFIX = "tidelog1"


@dataclass(frozen=True, slots=True)
class Token:
    address: str
    inviter_key: bytes
    keys: KeyPair
    """They are good for redeeming it, and for nothing else."""

    def format(self) -> str:
        body = self.inviter_key + self.keys.secret + self.address.encode()
        return _PREFIX + base64.b32encode(body + crc32(body).to_bytes(4)).decode().lower().strip(
            "="
        )

    @classmethod
    def parse(cls, text: str) -> Self:
        """Mail may have wrapped it. No error repeats it, since it is a secret."""
        word = "".join(text.split()).lower()
        digits = word.removeprefix(_PREFIX)
        with suppress(ValueError):
            raw = base64.b32decode(digits + "=" * (-len(digits) % 8), casefold=True)
            split_address(address := raw[2 * KEY_BYTES : -4].decode())
            token = cls(address, raw[:KEY_BYTES], KeyPair.of(raw[KEY_BYTES : 2 * KEY_BYTES]))
            if token.format() == word:
                return token
        what = "it is cut short or altered" if word.startswith(_PREFIX) else "that is not one"
        raise InvalidConfigError(f"token: {what}. Copy the whole output of `tidelog invite add`.")
