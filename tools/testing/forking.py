"""Starts a node by `fork`, from a process that has imported all that a node needs.

Nearly all of an ordinary start is five interpreters importing. A fork is safe only from a process
with no thread, socket or lock, so the supervisor forks its actors before it opens anything, and
each stands by until it is launched. An actor that dies later is replaced in the ordinary way.
"""

import gc
import importlib
import multiprocessing
import os
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.context import ForkProcess
from typing import Any

from ...actors import process
from ...actors.__main__ import run_node
from ...actors.supervisor.children import Child, spawn_actor
from ...actors.supervisor.supervision import ROLES
from ...transport.directory.launch import Orders
from ...transport.directory.layout import NodeDirectory

_IMPORTED_LATE = ("setproctitle", "tomlkit", "zmq.utils.z85")
_CAN_FORK = sys.platform == "linux"
"""On macOS, setting a process's title uses system libraries that do not survive a fork."""


def preload() -> None:
    for name in (*process.SHELLS.values(), *_IMPORTED_LATE):
        importlib.import_module(name, process.__package__)
    gc.freeze()  # Or each child's first collection would copy every page.


def fork_node(dir: str, settings: dict[str, Any]) -> tuple[int, int]:
    """Returns the supervisor's pid, which is also its group's, and the pipe for its `Report`."""
    readable, writable = os.pipe()
    orders = Orders(settings, writable, os.getpid())
    if (pid := os.fork()) == 0:
        status = 1
        try:
            status = _supervise(dir, orders, writable)
        finally:
            os._exit(status)
    os.close(writable)
    with suppress(OSError):  # The child does it too. It must hold whichever of us runs first.
        os.setpgid(pid, pid)
    return pid, readable


def _supervise(dir: str, orders: Orders, report_fd: int) -> int:
    os.setpgid(0, 0)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.umask(0o077)
    os.chdir("/")
    nowhere = os.open(os.devnull, os.O_RDWR)
    for standard in range(3):
        os.dup2(nowhere, standard)
    if not _CAN_FORK:
        os.set_inheritable(report_fd, True)
        os.execv(sys.executable, orders.command(dir))
    return run_node(NodeDirectory(dir), orders, _Standbys(report_fd).launch)


class _Fork(ForkProcess):
    def poll(self) -> int | None:
        return self.exitcode

    def wait(self) -> None:
        self.join()


class _Standbys:
    def __init__(self, report_fd: int) -> None:
        self._waiting: list[tuple[Child, Connection]] = []
        for _ in ROLES:
            theirs, ours = multiprocessing.Pipe(duplex=False)
            child = _Fork(target=self._stand_by, args=(theirs, report_fd), daemon=True)
            self._waiting.append((child, ours))
            child.start()
            theirs.close()

    def launch(self, launch: process.Launch) -> Child:
        if not self._waiting:
            return spawn_actor(launch)
        child, pipe = self._waiting.pop()
        with pipe:
            pipe.send(launch)
        return child

    def _stand_by(self, pipe: Connection, report_fd: int) -> None:
        """It closes the supervisor's ends of all pipes, so that those end with the supervisor."""
        os.close(report_fd)
        for _, inherited in self._waiting:
            inherited.close()
        with pipe:
            launch = pipe.recv()
        process.main(launch)
