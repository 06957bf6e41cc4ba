"""How a command reaches a running node."""

import time
from typing import TYPE_CHECKING

from ...transport.directory.layout import NodeDirectory

if TYPE_CHECKING:
    from ...client import Bus

_STARTING_GRACE_S = 1.0
"""A node that was started in the background a moment ago has not taken its lock yet."""


def await_node(directory: NodeDirectory) -> None:
    """Unlike a program, a person wants to hear at once that no node is running."""
    deadline = time.monotonic() + _STARTING_GRACE_S
    while not directory.is_locked():
        if time.monotonic() > deadline:
            raise directory.not_running()
        time.sleep(0.02)


def open_bus(directory: NodeDirectory, url: str | None = None) -> "Bus":
    from ...client import connect

    if not url:
        await_node(directory)
    return connect(url, dir=directory.path)
