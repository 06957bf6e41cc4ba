"""What a bridge tells people: on standard error, in `status`, and in the audit."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ...model.audit import AuditRecord
from ...model.errors import TidelogError
from ...model.status import BridgeStatus
from ...model.units import format_time, to_the_second
from ...transport.directory.audit_file import append_rotating, audit_line
from ..common.terminal import say
from .member import Member

_LOSS_SHOWN_S = 3600.0
_QUIET_S = 60.0
"""The same line is not said again within this time."""
_LINES_REMEMBERED = 100


class Reporter:
    def __init__(self, member: Member, system: str) -> None:
        self._directory = member.directory
        self.status = BridgeStatus(member.name, system)
        self._problems: dict[str, str] = {}
        """By the activity that each holds up."""
        self._loss, self._loss_shown_until = "", 0.0
        self._said_at: dict[str, float] = {}

    def current(self) -> BridgeStatus:
        loss = self._loss if time.monotonic() < self._loss_shown_until else None
        self.status.problem = next(iter(self._problems.values()), loss)
        return self.status

    def on_connected(self, address: str) -> None:
        self.status.connected, self.status.address = True, address
        self._problems.pop("connecting", None)
        self._said_at.clear()
        say(f"connected to {address}")

    def on_outage(self, address: str, reason: str) -> None:
        self.status.connected, self.status.address = False, address
        self._problems.clear()
        self.set_problem("connecting", f"waiting for {address}: {reason}")

    def set_problem(self, activity: str, problem: str | None) -> None:
        if problem is None:
            self._problems.pop(activity, None)
        elif self._problems.get(activity) != problem:
            self._problems[activity] = problem
            self._say(problem)

    @contextmanager
    def trying(self, activity: str) -> Iterator[None]:
        """Makes an error of the node's that will pass the activity's problem, and swallows it."""
        problem = None
        try:
            yield
        except TidelogError as error:
            if not error.retryable:
                raise
            problem = f"waiting for the node: {error}"
        finally:
            self.set_problem(activity, problem)

    def set_aside(self, channel: str, error: str) -> None:
        self.status.set_aside += 1
        self._say(f"warning: set aside in {channel}: {error}", kind="set aside")

    def lose(self, what: str) -> None:
        self.status.losses += 1
        self._loss = f"at {to_the_second(format_time(time.time()))}, {what}"
        self._loss_shown_until = time.monotonic() + _LOSS_SHOWN_S
        say(f"warning: {what}")
        name = self.status.name
        record = AuditRecord("bridge_loss", f"bridge {name}: {what}", {"bridge": name})
        with suppress(OSError), self._directory.as_owner():
            append_rotating(self._directory.audit_file, audit_line(record) + "\n")

    def _say(self, line: str, kind: str | None = None) -> None:
        now, kind = time.monotonic(), kind or line
        if kind not in self._said_at or now > self._said_at[kind] + _QUIET_S:
            if len(self._said_at) >= _LINES_REMEMBERED:
                self._said_at.clear()
            self._said_at[kind] = now
            say(line)
