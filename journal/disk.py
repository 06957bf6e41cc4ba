"""The file operations that the journal needs, so that tests can run it on a simulated disk."""

import fcntl
import os
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Literal, Protocol

Mode = Literal["read", "write", "create"]


class File(Protocol):
    def read(self, offset: int, size: int) -> bytes:
        """Shorter than `size` only at the end of the file."""

    def write(self, offset: int, data: bytes) -> None: ...
    def size(self) -> int: ...
    def truncate(self, size: int) -> None: ...
    def allocate(self, offset: int, size: int) -> None: ...
    def sync(self) -> None: ...
    def evict(self) -> None:
        """After a sync, makes the next read come from the disk and not from memory."""

    def close(self) -> None: ...


class Disk(Protocol):
    """A node's directory. Names are relative to it, and failures are `OSError`s."""

    def open(self, name: str, mode: Mode = "read") -> File:
        """`create` also makes the folder, and empties a file that is there."""

    def list(self, folder: str) -> list[str]:
        """The sorted names in `folder`, or none if it is missing."""

    def rename(self, name: str, new_name: str) -> None: ...
    def remove(self, name: str) -> None:
        """Does nothing if the file is missing."""

    def sync_folder(self, folder: str) -> None: ...
    def free_bytes(self) -> int: ...
    def describe(self, name: str) -> str:
        """The file's name as an error should give it."""


def read_whole(disk: Disk, name: str) -> bytes | None:
    try:
        file = disk.open(name)
    except FileNotFoundError:
        return None
    try:
        return file.read(0, file.size())
    finally:
        file.close()


def write_whole(disk: Disk, name: str, data: bytes) -> None:
    """Durably replaces a file. A crash leaves either the old one or the new one."""
    stage(disk, name, data)
    publish(disk, name)


def staged(name: str) -> str:
    return name + ".tmp"


def stage(disk: Disk, name: str, data: bytes) -> None:
    """The half of `write_whole` that needs space. If it fails, nothing has changed."""
    file = disk.open(staged(name), "create")
    try:
        file.write(0, data)
        file.sync()
    except OSError:
        disk.remove(staged(name))
        raise
    finally:
        file.close()


def publish(disk: Disk, name: str) -> None:
    disk.rename(staged(name), name)
    disk.sync_folder(os.path.dirname(name))


class LocalDisk:
    """The real disk. Every call that can block runs inside `around`.

    With it an actor tells a stall from a hang, and a command acts as the directory's owner.
    """

    def __init__(self, root: Path, around: AbstractContextManager[None] | None = None) -> None:
        self._root = root
        self._around = around or nullcontext()

    def open(self, name: str, mode: Mode = "read") -> File:
        path = self._root / name
        flags = {"read": os.O_RDONLY, "write": os.O_RDWR}.get(
            mode, os.O_RDWR | os.O_CREAT | os.O_TRUNC
        )
        with self._around:
            if mode == "create" and not path.parent.exists():
                path.parent.mkdir(0o700, exist_ok=True)
                self.sync_folder("")
            return _LocalFile(os.open(path, flags, 0o600), self._around)

    def list(self, folder: str) -> list[str]:
        with self._around, suppress(FileNotFoundError):
            return sorted(os.listdir(self._root / folder))
        return []

    def rename(self, name: str, new_name: str) -> None:
        with self._around:
            os.replace(self._root / name, self._root / new_name)

    def remove(self, name: str) -> None:
        with self._around:
            (self._root / name).unlink(missing_ok=True)

    def sync_folder(self, folder: str) -> None:
        with self._around:
            fd = os.open(self._root / folder, os.O_RDONLY)
            try:
                _sync(fd, is_folder=True)
            finally:
                os.close(fd)

    def free_bytes(self) -> int:
        with self._around:
            space = os.statvfs(self._root)
        return space.f_bavail * space.f_frsize

    def describe(self, name: str) -> str:
        return str(self._root / name)


class _LocalFile:
    def __init__(self, fd: int, around: AbstractContextManager[None]) -> None:
        self._fd = fd
        self._around = around

    def read(self, offset: int, size: int) -> bytes:
        with self._around:
            return os.pread(self._fd, size, offset)

    def write(self, offset: int, data: bytes) -> None:
        with self._around:
            # A disk that fills up gives a short write first, and the error on the next call.
            done = os.pwrite(self._fd, data, offset)
            while done < len(data):
                done += os.pwrite(self._fd, memoryview(data)[done:], offset + done)

    def size(self) -> int:
        return os.fstat(self._fd).st_size

    def truncate(self, size: int) -> None:
        with self._around:
            os.ftruncate(self._fd, size)

    def allocate(self, offset: int, size: int) -> None:
        if hasattr(os, "posix_fallocate"):
            with self._around:
                os.posix_fallocate(self._fd, offset, size)

    def sync(self) -> None:
        with self._around:
            _sync(self._fd)

    def evict(self) -> None:
        if hasattr(os, "posix_fadvise"):
            with self._around:
                os.posix_fadvise(self._fd, 0, 0, os.POSIX_FADV_DONTNEED)

    def close(self) -> None:
        with self._around:
            os.close(self._fd)


def _sync(fd: int, is_folder: bool = False) -> None:
    if full_sync := vars(fcntl).get("F_FULLFSYNC"):  # On macOS, nothing less flushes the drive.
        fcntl.fcntl(fd, full_sync)
    elif is_folder:
        os.fsync(fd)
    else:
        os.fdatasync(fd)
