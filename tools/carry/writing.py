"""Appends records to a parcel's files.

A record is written whole or taken back, so a full stick still holds a parcel that can be read. No
file stays open between records, since one stick may have a parcel for each of a thousand peers.
"""

import errno
import os
import secrets
from pathlib import Path

from ...model.limits import MIB
from ...transport.directory.keys import KeyPair
from ...transport.directory.layout import sync_path
from .folder import file_name
from .sealing import ID_BYTES, Label, Seal

FILE_BYTES = 1024 * MIB
"""With the largest record, well under the 4 GiB of FAT."""

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class ParcelWriter:
    def __init__(self, folder: Path, keys: KeyPair, receiver: bytes) -> None:
        self._folder = folder
        self._label = Label(keys.public, receiver, secrets.token_bytes(ID_BYTES))
        self._seal = Seal(self._label, keys)
        self._sizes: list[int] = []
        """Of each file."""
        self._records = 0

    @property
    def size(self) -> int:
        return sum(self._sizes)

    def append(self, content: bytes) -> bool:
        """False if there is no room for it."""
        sizes, record = self._sizes.copy(), self._seal.close(self._records, content)
        if not sizes or sizes[-1] >= FILE_BYTES:
            record = self._label.header(len(sizes)) + record
            sizes.append(0)
        path = self._path(len(sizes) - 1)
        try:
            with path.open("r+b" if sizes[-1] else "xb") as file:
                file.seek(sizes[-1])
                file.write(record)
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise
            if sizes[-1]:
                os.truncate(path, sizes[-1])
            else:
                path.unlink(missing_ok=True)
            return False
        sizes[-1] += len(record)
        self._sizes, self._records = sizes, self._records + 1
        return True

    def sync(self) -> None:
        for number in range(len(self._sizes)):
            sync_path(self._path(number))

    def _path(self, number: int) -> Path:
        return self._folder / file_name(self._label, number)
