"""The supervisor: the parent of the four actors. It holds the directory, and sees no event."""

import os
import secrets
import signal
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec

from ...model.audit import AuditRecord, Detail
from ...model.errors import (
    InvalidConfigError,
    JournalWriteFailedError,
    NodeUnavailableError,
    TidelogError,
)
from ...model.settings import Settings
from ...model.status import NodeStatus
from ...model.version import VERSION
from ...transport.directory.layout import NodeDirectory
from ...transport.directory.orphans import reap_orphans
from ...transport.messages.client import AuditLines, Done, GetAudit, GetStatus, Status
from ...transport.messages.envelope import Body, UnreadableError, decode, encode
from ...transport.messages.internal.broker import Role
from ...transport.messages.internal.supervisor import Beat, Fatal, Rename
from ...transport.sockets.local_server import LocalServer
from .. import process
from .audit_log import AuditLog
from .children import Child, StartActor
from .supervision import Supervision

_TICK_S = 1.0
_STOP_GRACE_S = 3.0
_STOP_ORDER: tuple[tuple[Role, ...], ...] = (("peer-link",), ("broker",), ("writer", "reader"))


class Supervisor:
    def __init__(
        self, directory: NodeDirectory, settings: Settings, log: AuditLog, start_actor: StartActor
    ) -> None:
        self._start_actor = start_actor
        self._directory, self._settings, self._log = directory, settings, log
        self._instance = secrets.randbits(63)
        self._supervision = Supervision(time.monotonic())
        self._processes: dict[Role, Child] = {}
        self._server = LocalServer(directory, "supervisor")
        self._is_ready = self._stopping = False
        self._address: str | None = None
        self._fatal: TidelogError | None = None
        self._watch_signals()

    def _watch_signals(self) -> None:
        wakeup, writable = os.pipe()
        os.set_blocking(writable, False)
        signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
        self._server.watch(wakeup, lambda: os.read(wakeup, 4096))
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda *_: setattr(self, "_stopping", True))

    def run(self, on_ready: Callable[[str | None], object], parent_pid: int | None) -> None:
        """Returns after a signal, or the end of `parent_pid`. Raises what no restart can mend."""
        try:
            while not (self._stopping or self._fatal) and parent_pid in (None, os.getppid()):
                self._keep_alive(time.monotonic())
                if not self._is_ready:
                    self._check_start(on_ready)
                self._wait(self._supervision.next_start_at())
        finally:
            self._stop()
        if self._fatal:
            self._log.add(AuditRecord(self._fatal.code, str(self._fatal)), is_printed=True)
            raise self._fatal
        self._audit("node_stopped", f"{self._settings.name} has stopped")

    def _check_start(self, on_ready: Callable[[str | None], object]) -> None:
        if self._supervision.all_running:
            self._is_ready, listen = True, self._settings.listen
            where = f"not listening on {listen} yet" if listen else "on no network port"
            where = f"listening on {self._address}" if self._address else where
            self._audit("node_started", f"{self._settings.name} is ready, {where}")
            on_ready(self._address)
        elif self._supervision.is_hopeless(now := time.monotonic()):
            problems = "; ".join(self._supervision.report(now).problems)
            self._fatal = NodeUnavailableError(
                f"it did not start: {problems}. See `tidelog audit`."
            )

    def _keep_alive(self, now: float) -> None:
        for role, how in self._reap():
            delay_s = self._supervision.exited(role, how, now)
            when = f"in {delay_s:g}s" if delay_s else "now"
            self._audit("actor_restarted", f"the {role} {how}; restarting it {when}", actor=role)
        for role in self._supervision.hung(now):
            self._audit("actor_hung", f"the {role} stopped answering; killing it", actor=role)
            self._processes[role].kill()
        for role in self._supervision.due(now):
            self._start(role, now)

    def _start(self, role: Role, now: float) -> None:
        launch = process.Launch(role, self._directory, self._settings, os.getpid(), self._instance)
        try:
            child = self._start_actor(launch)
        except OSError as error:
            self._supervision.started(role, 0, now)
            self._supervision.exited(role, f"could not be started: {error.strerror}", now)
        else:
            self._processes[role] = child
            self._supervision.started(role, child.pid or 0, now)

    def _reap(self) -> list[tuple[Role, str]]:
        reap_orphans(lambda: [child.poll() for child in self._processes.values()])
        ended = []
        for role, child in list(self._processes.items()):
            if (code := child.poll()) is not None:
                del self._processes[role]
                how = f"exited with status {code}" if code >= 0 else f"was killed by signal {-code}"
                ended.append((role, how))
        return ended

    def _wait(self, until: float) -> None:
        incoming = self._server.receive(max(0.0, min(_TICK_S, until - time.monotonic())))
        if incoming and incoming[1] is not None:
            with suppress(UnreadableError):
                envelope = decode(incoming[1])
                if reply := self._handle(envelope.body):
                    self._server.send(incoming[0], encode(envelope.id, reply))

    def _handle(self, body: Body) -> Body | None:
        match body:
            case Beat():
                self._log.dropped += body.dropped
                if body.address:  # A port chosen by the system must outlast the link.
                    self._address = body.address
                    self._settings = msgspec.structs.replace(self._settings, listen=body.address)
                if self._supervision.heard(body, time.monotonic()):
                    message = f"the {body.role} is waiting for the disk"
                    self._audit("actor_stalled", message, actor=body.role)
            case AuditRecord(JournalWriteFailedError.code, message) if not self._is_ready:
                self._fatal = JournalWriteFailedError(f"{message}. Mend the disk, or free space.")
            case AuditRecord("listen_failed", message) if not self._is_ready:
                self._fatal = InvalidConfigError(
                    f"listen: {message}. Choose another address or port."
                )
            case AuditRecord():
                self._log.add(body)
            case Fatal():
                self._fatal = self._fatal or body.failure.error()
            case Rename(name):
                self._rename(name)
                return Done()
            case GetStatus():
                return Status(self._status())
            case GetAudit():
                return AuditLines(self._log.unwritten())
            case Done():
                return body
        return None

    def _rename(self, name: str) -> None:
        """The actors that know the name drain, and their successors are given the new one."""
        if name != self._settings.name:
            self._audit("node_renamed", f"{self._settings.name} is now named {name}")
            self._settings = msgspec.structs.replace(self._settings, name=name)
            for role in self._processes.keys() & {"broker", "peer-link"}:
                self._processes[role].terminate()

    def _status(self) -> NodeStatus:
        status = self._supervision.report(time.monotonic())
        status.name, status.version, status.pid = self._settings.name, VERSION, os.getpid()
        status.address, status.audit_dropped = self._address, self._log.dropped
        status.problems += self._server.problems()
        return status

    def _stop(self) -> None:
        """Each actor outlives those whose last writes go through it."""
        if os.getpgrp() == os.getpid():
            os.killpg(0, signal.SIGCONT)  # A paused process would never see its SIGTERM.
        for roles in _STOP_ORDER:
            deadline = time.monotonic() + _STOP_GRACE_S
            if "broker" in roles and not self._fatal:
                deadline += self._settings.write_timeout
            self._reap()
            for role in self._processes.keys() & roles:
                self._processes[role].terminate()
            while self._processes.keys() & roles and time.monotonic() < deadline:
                self._wait(deadline)
                self._reap()
        for child in self._processes.values():
            child.kill()
        for child in self._processes.values():
            child.wait()

    def _audit(self, kind: str, message: str, **details: Detail) -> None:
        self._log.add(AuditRecord(kind, message, details))
