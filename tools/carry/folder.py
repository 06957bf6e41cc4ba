"""The parcels in a folder. Each is one or more files, known by their headers.

Names only help people, and keep files apart. It uses no links, modes, locks, renames or times, so
any file system will do.
"""

import errno
import os
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from ...model.errors import InvalidConfigError
from ...transport.directory.keys import KeyPair, format_key
from ...transport.directory.layout import sync_folder
from .sealing import FORMAT, HEADER_BYTES, DamagedError, Label, Seal

SUFFIX = ".tidelog"

_KEY_LETTERS = 8
_MOST_FILES = 100_000


def _prefix(sender: bytes, receiver: bytes) -> str:
    return f"{format_key(sender)[:_KEY_LETTERS]}-to-{format_key(receiver)[:_KEY_LETTERS]}-"


def file_name(label: Label, number: int) -> str:
    return f"{_prefix(label.sender, label.receiver)}{label.id.hex()[:12]}-{number}{SUFFIX}"


@dataclass(slots=True, eq=False)
class Parcel:
    label: Label
    format: int
    files: dict[int, Path] = field(default_factory=dict)

    def __str__(self) -> str:
        return self.files[min(self.files)].name

    @property
    def is_readable(self) -> bool:
        return self.format == FORMAT

    def records(self, keys: KeyPair) -> Generator[bytes, None, None]:
        """Raises `DamagedError` or `OSError` after the last good one."""
        seal, index = Seal(self.label, keys), 0
        for number in range(len(self.files)):
            if number not in self.files:
                raise DamagedError("lacks one of its files")
            with self.files[number].open("rb") as file:
                file.seek(HEADER_BYTES)
                while (record := seal.open(index, file)) is not None:
                    yield record
                    index += 1
        if not index:
            raise DamagedError("is cut short")

    def cover(self, keys: KeyPair) -> bytes:
        with closing(self.records(keys)) as records:
            return next(records)

    def remove(self) -> None:
        """The last file first, so that what is left at any moment can be read."""
        for number in sorted(self.files, reverse=True):
            self.files[number].unlink(missing_ok=True)


ByPeer = dict[bytes, list[Parcel]]


class Folder:
    """As it was found."""

    def __init__(self, path: str) -> None:
        self.path = Path(path).expanduser()
        self.junk: dict[Path, str] = {}
        """Files that are named like ours, and what is wrong with each."""
        self._parcels: dict[Label, Parcel] = {}
        if not (path and self.path.is_dir()):
            problem = "is not a folder" if path and self.path.exists() else "does not exist"
            raise InvalidConfigError(f"via: {path!r} {problem}. Is the stick mounted?")
        self._device = self.path.stat().st_dev
        # macOS leaves a hidden file of its own beside each one that it copies.
        names = [n for n in os.listdir(self.path) if n.lower().endswith(SUFFIX) and n[0] != "."]
        if len(names) > _MOST_FILES:
            raise InvalidConfigError(f"via: {path} has over {_MOST_FILES:,} carried files.")
        for name in sorted(names):
            self._add(self.path / name)

    def _add(self, path: Path) -> None:
        try:
            if not path.is_file():
                raise DamagedError("is not a file")
            with path.open("rb") as file:
                label, number, format = Label.parse(file.read(HEADER_BYTES))
        except DamagedError as error:
            self.junk[path] = str(error)
        except OSError as error:
            self.junk[path] = f"cannot be read ({error.strerror})"
        else:
            self._parcels.setdefault(label, Parcel(label, format)).files.setdefault(number, path)

    def correspondence(self, key: bytes) -> tuple[ByPeer, ByPeer]:
        """The parcels for the node with this key, and those from it."""
        incoming, outgoing = ByPeer(), ByPeer()
        for label, parcel in self._parcels.items():
            if label.receiver == key:
                incoming.setdefault(label.sender, []).append(parcel)
            elif label.sender == key:
                outgoing.setdefault(label.receiver, []).append(parcel)
        return incoming, outgoing

    def sync(self) -> None:
        """A stick that was pulled can leave its mount point behind, which takes files as well."""
        sync_folder(self.path)
        if self.path.stat().st_dev != self._device:
            raise OSError(errno.ENODEV, "it is no longer mounted")

    def remove_junk(self, sender: bytes, receiver: bytes) -> None:
        """What is left of our own, where a stick was pulled before a header was on it."""
        for path in self.junk:
            if path.name.lower().startswith(_prefix(sender, receiver)):
                with suppress(OSError):
                    path.unlink()
