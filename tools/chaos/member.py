"""One real node, through all of its lives. Only its own processes are ever signalled."""

import os
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from ...client import Node, NodeUnavailableError, connect, start_node
from ...journal.disk import LocalDisk
from ...journal.files import list_all
from ...model.files import FileName
from ...model.limits import KIB
from ...model.settings import Settings
from ...model.status import NodeStatus
from ...transport.messages.internal.broker import Role
from .channels import RETENTION_AGE_S
from .rewrites import Rewrite, rewrites_under_way

PATIENCE_S = 60.0
"""What has not come back after this long is taken never to."""
_CLIENT_TIMEOUT_S = 1.5
"""Shorter than many faults, so that some outcomes stay unknown."""

# Tight enough that timeouts, rolls, every kind of rewrite and the reader are part of every run.
_SETTINGS = Settings(
    listen="127.0.0.1:0",
    write_timeout=0.4,
    segment_size=32 * KIB,
    segment_age=1.0,
    cache_size=32 * KIB,
    retention_age=RETENTION_AGE_S,
)


class Member:
    def __init__(self, name: str, folder: Path) -> None:
        self.name, self._dir = name, folder / name
        self.bus = connect(self._dir, _CLIENT_TIMEOUT_S)
        self.patient_bus = connect(self._dir, PATIENCE_S)
        """For the checks, which ask what the node holds and not how soon it says so."""
        self.node: Node | None = None
        """None while it is down."""
        self.peers: list[str] = []
        self.packs: set[FileName] = set()
        """All that have been seen in its journal."""
        self._lock = threading.RLock()
        self._is_retired = False
        self._last_status = NodeStatus()

    def address(self) -> str | None:
        node = self.node
        return node.address if node else None

    def start(self) -> Node:
        # Every setting is given, so that no TIDELOG_* variable can change the run.
        settings = msgspec.structs.asdict(_SETTINGS) | {"name": self.name}
        watchdog = threading.Timer(PATIENCE_S, self._abandon_start)
        with self._lock:
            if self._is_retired:
                raise NodeUnavailableError("the run is over.")
            try:
                watchdog.start()
                self.node = start_node(self._dir, **settings)
            finally:
                watchdog.cancel()
            return self.node

    def _abandon_start(self) -> None:
        """`start_node` has no timeout, and names no process until it returns."""
        for child in psutil.Process().children():
            with suppress(psutil.NoSuchProcess):
                if str(self._dir) in child.cmdline():
                    _kill_group(child.pid)

    def kill(self) -> bool:
        """kill -9 of the whole process group. False if it was down already."""
        with self._lock:
            if (node := self.node) is None:
                return False
            self.node = None
            _kill_group(node.pid)
            node.stop()
            return True

    def retire(self) -> None:
        """Kills it for good, even if another thread is about to restart it."""
        self._is_retired = True
        self.kill()
        self.bus.close()
        self.patient_bus.close()

    def note_packs(self) -> None:
        self.packs.update(name for name in list_all(LocalDisk(self._dir)) if name.is_pack)

    def rewrites(self) -> set[Rewrite]:
        return rewrites_under_way(LocalDisk(self._dir))

    def has_quit(self) -> bool:
        """Whether the supervisor ended without being told to."""
        node = self.node
        return node is not None and not _is_alive(node.pid) and node is self.node

    def status(self) -> NodeStatus | None:
        try:
            status = self._last_status = msgspec.convert(self.bus.status(), NodeStatus)
        except NodeUnavailableError:
            return None
        return status

    def find(self, role: Role) -> psutil.Process | None:
        # `status` is slow while an actor is paused, which is the best time to strike another.
        return self._find_in(self._last_status, role) or self._find_in(self.status(), role)

    def _find_in(self, status: NodeStatus | None, role: Role) -> psutil.Process | None:
        node, actor = self.node, status.actors.get(role) if status else None
        if node and actor and actor.pid:
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(actor.pid)
                if process.ppid() == node.pid and _is_alive(process.pid):
                    return process
        return None


def _kill_group(group: int) -> None:
    """The leader is a child that has not been waited for, so the number is still its own."""
    with suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies.
        os.killpg(group, signal.SIGKILL)
    deadline = time.monotonic() + PATIENCE_S
    for pid in psutil.pids():
        with suppress(ProcessLookupError):
            while os.getpgid(pid) == group and _is_alive(pid) and time.monotonic() < deadline:
                time.sleep(0.005)


def _is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
