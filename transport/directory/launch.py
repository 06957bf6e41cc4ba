"""What the process that starts a node tells the supervisor, and what it hears back."""

import fcntl
import os
import sys
from typing import Any

import msgspec
from msgspec import Struct

from ..messages.client import Failure
from .titles import SUPERVISOR

EXIT_FATAL = 78
"""The node stopped for a reason that a restart cannot mend."""

_MODULE = f"{__name__.partition('.')[0]}.actors"


class Orders(Struct):
    settings: dict[str, Any]
    report_fd: int | None = None
    """A pipe for the `Report`. A node that has one logs to a file, and not to its terminal."""
    parent_pid: int | None = None
    """The node stops when this process ends."""

    def command(self, directory: str) -> list[str]:
        # Without -P, a file in the working directory could stand in for a module.
        return [sys.executable, "-P", "-m", _MODULE, directory, msgspec.json.encode(self).decode()]


class Report(Struct):
    address: str | None = None
    failure: Failure | None = None


def report_pipe() -> tuple[int, int]:
    """The end for the child has no standard stream's number, even if those are closed here."""
    readable, writable = os.pipe()
    try:
        return readable, fcntl.fcntl(writable, fcntl.F_DUPFD_CLOEXEC, 3)
    except OSError:
        os.close(readable)
        raise
    finally:
        os.close(writable)


def is_supervisor(command: list[str]) -> bool:
    return _MODULE in command or " ".join(command).startswith(SUPERVISOR)
