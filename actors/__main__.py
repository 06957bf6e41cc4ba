"""A node's first process. `tidelog run`, `tidelog start` and `start_node` all come here."""

import os
import socket
import sys
from collections.abc import Callable
from contextlib import suppress

import msgspec

from ..model.audit import AuditRecord
from ..model.errors import InvalidConfigError, TidelogError
from ..transport.directory import in_force
from ..transport.directory.config import load_settings
from ..transport.directory.edits import remember_name
from ..transport.directory.keys import ensure_keys
from ..transport.directory.launch import EXIT_FATAL, Orders, Report
from ..transport.directory.layout import NodeDirectory
from ..transport.directory.owner import Owner
from ..transport.directory.restores import restore_warning
from ..transport.directory.titles import SUPERVISOR, set_title
from ..transport.messages.client import Failure
from .supervisor.audit_log import AuditLog
from .supervisor.children import StartActor, spawn_actor
from .supervisor.supervisor import Supervisor


def main() -> int:
    orders = msgspec.json.decode(sys.argv[2], type=Orders)
    return run_node(NodeDirectory(sys.argv[1]), orders, spawn_actor)


def run_node(directory: NodeDirectory, orders: Orders, start_actor: StartActor) -> int:
    """Returns the exit status."""

    def report(outcome: Report) -> bool:
        fd, orders.report_fd = orders.report_fd, None
        if fd is not None:
            with suppress(OSError), open(fd, "wb") as pipe:
                pipe.write(msgspec.json.encode(outcome) + b"\n")
        return fd is not None

    def on_ready(address: str | None) -> None:
        with suppress(OSError):  # Not sooner: a start that fails must leave the warning.
            directory.backup_file.unlink()
        if not report(Report(address)):
            _tell_systemd(b"READY=1")

    try:
        _run(directory, orders, on_ready, start_actor)
    except TidelogError as error:
        if not report(Report(failure=Failure.of(error))):
            print(f"error: {error.code}: {error}", file=sys.stderr)
        return EXIT_FATAL
    return 0


def _run(
    directory: NodeDirectory,
    orders: Orders,
    on_ready: Callable[[str | None], object],
    start_actor: StartActor,
) -> None:
    _become_owner(directory)
    settings = load_settings(directory, orders.settings)
    directory.create()
    os.umask(0o077)
    if directory.lock() is None:
        pid = directory.recorded_pid()
        holder = f"a node is already running there (pid {pid})" if pid else "it is in use"
        raise InvalidConfigError(
            f"dir: cannot use {directory.path}: {holder}. "
            "Stop it with `tidelog stop`, or choose another directory with --dir."
        )
    set_title(f"{SUPERVISOR} {directory.path}")
    _lead_process_group()
    _record_pid(directory, os.getpid())
    log = AuditLog(directory.audit_file, None if orders.report_fd is None else directory.log_file)
    try:
        ensure_keys(directory)
        remember_name(directory, settings.name)
        in_force.record(directory, in_force.resolve(directory, orders.settings))
        if warning := restore_warning(directory):
            log.add(AuditRecord("restored", warning))
        os.chdir("/")
        Supervisor(directory, settings, log, start_actor).run(on_ready, orders.parent_pid)
    finally:
        log.close()
        _record_pid(directory, 0)
        for socket_file in directory.run.glob("*.sock"):
            socket_file.unlink(missing_ok=True)


def _become_owner(directory: NodeDirectory) -> None:
    if owner := Owner.of(directory.path):
        with directory.usable():
            owner.become()
        for needed in (sys.executable, os.__file__, __file__):
            if not os.access(needed, os.R_OK):
                raise InvalidConfigError(
                    f"dir: a node in {directory.path} runs as its owner, {owner.name}, who cannot "
                    f"read {needed}. Install tidelog where they can, or give root the directory."
                )


def _tell_systemd(state: bytes) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
            systemd.sendto(state, "\0" + address[1:] if address.startswith("@") else address)


def _lead_process_group() -> None:
    """Unless that would take the node out of the reach of its terminal's Ctrl-C."""
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        if os.tcgetpgrp(terminal.fileno()) == os.getpgrp():
            return
    with suppress(OSError):
        os.setpgid(0, 0)


def _record_pid(directory: NodeDirectory, pid: int) -> None:
    # In place and at a fixed width, which needs no free space after the first time.
    with suppress(OSError), open(os.open(directory.pid_file, os.O_RDWR | os.O_CREAT), "wb") as file:
        file.write(b"%10d\n" % pid)


if __name__ == "__main__":
    sys.exit(main())
