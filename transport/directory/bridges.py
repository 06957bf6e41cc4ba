"""How running bridges show in `status`: each holds the lock on a file that says how it is.

The file keeps its size and is written in place, so a full disk cannot silence a bridge.
"""

import fcntl
import os
from contextlib import suppress
from pathlib import Path

import msgspec

from ...model.limits import KIB
from ...model.status import BridgeStatus
from .layout import NodeDirectory

_SUFFIX = ".bridge"
_FILE_BYTES = 4 * KIB
_PROBLEM_LETTERS = 500
_READS = 3


class Notice:
    def __init__(self, directory: NodeDirectory, name: str) -> None:
        with directory.usable(), directory.as_owner():
            directory.run.mkdir(0o700, exist_ok=True)
            self._fd = os.open(directory.run / f"{name}{_SUFFIX}", os.O_RDWR | os.O_CREAT, 0o600)
        self._posted = b""

    def take(self) -> bool:
        """False while another bridge has the name."""
        with suppress(BlockingIOError):
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False

    def post(self, status: BridgeStatus) -> None:
        status.problem = status.problem and status.problem[:_PROBLEM_LETTERS]
        if (text := msgspec.json.encode(status)) != self._posted:
            with suppress(OSError):
                os.pwrite(self._fd, text.ljust(_FILE_BYTES), 0)
                self._posted = text

    def close(self) -> None:
        os.close(self._fd)


def running_bridges(directory: NodeDirectory) -> list[BridgeStatus]:
    return list(filter(None, map(_read, sorted(directory.run.glob(f"*{_SUFFIX}")))))


def _read(path: Path) -> BridgeStatus | None:
    with suppress(OSError), open(path, "rb") as file:
        with suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return None
        for _ in range(_READS):  # A read can meet a write.
            with suppress(msgspec.DecodeError, UnicodeError):
                text = os.pread(file.fileno(), _FILE_BYTES, 0)
                return msgspec.json.decode(text, type=BridgeStatus)
    return None
