"""Starting and stopping a node from another process."""

import atexit
import os
import signal
import subprocess
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Self, cast

import msgspec

from ..model.errors import NodeUnavailableError
from ..model.grants import RemoteClient
from ..model.settings import parse_settings
from ..model.units import as_written
from ..transport.directory.config import load_settings
from ..transport.directory.edits import (
    add_party,
    make_peer,
    remove_party,
    remove_policy,
    set_policy,
)
from ..transport.directory.keys import format_key, load_keys
from ..transport.directory.launch import Orders, Report, is_supervisor, report_pipe
from ..transport.directory.layout import NodeDirectory
from .flows import Duration, PathLike

Patterns = str | Iterable[str]

_PID_PATIENCE_S = 3.0
_STOP_PATIENCE_S = 60.0


def start_node(dir: PathLike | None = None, **settings: object) -> "Node":
    """Starts a node, and returns when it is ready. It ends with the calling process.

    `settings` are those of `tidelog.toml`. With port 0 in `listen`, the system chooses one.
    """
    directory = NodeDirectory(dir)
    return Node(directory, *launch(directory, settings, parent_pid=os.getpid()))


def orders_for(directory: NodeDirectory, settings: Mapping[str, object]) -> Orders:
    load_settings(directory, settings)  # Refuses a bad one before anything is created.
    return Orders(parse_settings(settings, "as given"))


def launch(
    directory: NodeDirectory, settings: Mapping[str, object], parent_pid: int | None
) -> tuple["subprocess.Popen[bytes]", str | None]:
    """Returns the supervisor, and the address that the node listens on."""
    orders = orders_for(directory, settings)
    readable, orders.report_fd = report_pipe()
    orders.parent_pid = parent_pid
    with open(readable, "rb") as pipe:
        # A new interpreter, because `spawn` in this one would run the caller's script again.
        with open(orders.report_fd, "wb"):
            process = subprocess.Popen(
                orders.command(str(directory.path)),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[orders.report_fd],
                # Linux shares processor time by session, and a wake-up across two is slow.
                start_new_session=parent_pid is None,
                process_group=None if parent_pid is None else 0,
            )
        try:
            answer = pipe.readline()
        except BaseException:
            process.terminate()
            process.wait()
            raise
    report = msgspec.json.decode(answer, type=Report) if answer else None
    if report is None or report.failure:
        process.wait()
        if report and report.failure:
            raise report.failure.error()
        raise NodeUnavailableError("the node ended while starting. `tidelog run` will show why.")
    return process, report.address


def stop_node(directory: NodeDirectory) -> bool:
    """Returns when every process of the node is gone. False if none was running."""
    import psutil

    started_at = time.monotonic()
    family: list[psutil.Process] = []
    while not family and directory.is_locked():
        with suppress(psutil.NoSuchProcess):
            pid = directory.recorded_pid()
            if pid and is_supervisor((supervisor := psutil.Process(pid)).cmdline()):
                family = [supervisor, *supervisor.children()]
                supervisor.terminate()
                supervisor.resume()
        if not family and time.monotonic() > started_at + _PID_PATIENCE_S:
            raise NodeUnavailableError(
                f"{directory.path} is in use, but {directory.pid_file} does not name a node. "
                "Wait for any other command to end, or send SIGTERM to the pid in `tidelog status`."
            )
        time.sleep(0.01)
    for process in family:
        with suppress(psutil.NoSuchProcess):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                if time.monotonic() > started_at + _STOP_PATIENCE_S:
                    raise NodeUnavailableError(
                        f"process {process.pid} has not ended. It may be waiting for the disk."
                    )
                time.sleep(0.01)
    return bool(family)


class Node:
    """A node that this process started."""

    def __init__(
        self, directory: NodeDirectory, process: "subprocess.Popen[bytes]", address: str | None
    ) -> None:
        self._directory, self._process, self._owner = directory, process, os.getpid()
        self.dir = directory.path
        self.pid = process.pid
        """The supervisor's, which is also the process group's."""
        self.key = format_key(load_keys(directory).public)
        self.address = address
        """`HOST:PORT`, or None if the node does not listen."""
        atexit.register(self.stop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def add_peer(
        self,
        name: str,
        key: str,
        address: str | None = None,
        *,
        channel: Patterns = (),
        send: Patterns = (),
        receive: Patterns = (),
        ping: Duration | None = None,
        linger: Duration | None = None,
        budget: str | Iterable[str] = (),
    ) -> None:
        """Like `tidelog peer add`. With no patterns, every channel is shared."""
        grants = _several(channel), _several(send), _several(receive)
        ping, linger = as_written(ping), as_written(linger)
        peer = make_peer(name, key, address, *grants, ping, linger, _several(budget))
        add_party(self._directory, peer)

    def remove_peer(self, name: str) -> None:
        remove_party(self._directory, "peers", name)

    def add_client(
        self,
        name: str,
        key: str,
        *,
        read: Patterns = (),
        write: Patterns = (),
        subject: str | None = None,
    ) -> None:
        """Like `tidelog client add`."""
        client = RemoteClient(name, key, _several(read), _several(write), subject)
        add_party(self._directory, client)

    def remove_client(self, name: str) -> None:
        remove_party(self._directory, "clients", name)

    def set_channel(
        self,
        pattern: str,
        *,
        age: Duration | None = None,
        size: int | str | None = None,
        latest: bool | None = None,
        priority: str | None = None,
        until_peer: str | Iterable[str] | None = None,
        until_consumer: str | Iterable[str] | None = None,
    ) -> None:
        """Like `tidelog channel set`. Only the fields given change, and "none" clears one."""
        peers, consumers = (
            None if own is None else _several(own) or "none" for own in (until_peer, until_consumer)
        )
        limits = {"age": as_written(age), "size": size, "latest": latest, "priority": priority}
        set_policy(self._directory, pattern, **limits, until_peer=peers, until_consumer=consumers)

    def unset_channel(self, pattern: str) -> None:
        remove_policy(self._directory, pattern)

    def stop(self) -> None:
        """Drains the node, and returns when every process is gone."""
        atexit.unregister(self.stop)
        if os.getpid() == self._owner and self._process.poll() is None:
            self._process.terminate()
            self._process.send_signal(signal.SIGCONT)
            self._process.wait()


def _several(given: str | Iterable[str]) -> tuple[str, ...]:
    is_many = isinstance(given, Iterable) and not isinstance(given, str)
    return tuple(given) if is_many else (cast(str, given),)
