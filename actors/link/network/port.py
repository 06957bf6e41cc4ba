"""Binds the address that the node was told to listen on, and keeps trying for as long as it takes.

Under DHCP or a VPN, an address or its name comes up after the node. Once bound, the port is held
until the process ends, and callers wait in its backlog while there is no broker.
"""

import errno
import os
import socket
from concurrent.futures import Future

from ....model.audit import Audit, AuditRecord
from ....model.limits import KIB
from ....model.settings import join_address, split_address
from ....transport.sockets.addresses import start_resolving
from ....transport.sockets.targets import DIAL_TICK_S
from ....transport.sockets.unsent import limit_unsent

_RETRY_S = 1.0
_LOOKUP_PATIENCE_S = 2.0
_BACKLOG = 1024
_UNSENT_BYTES = 128 * KIB


class Port:
    def __init__(self, listen: str | None, audit: Audit) -> None:
        self._listen, self._audit = listen, audit
        self.socket: socket.socket | None = None
        self.address: str | None = None
        self.problem: str | None = None
        self.wake_at = 0.0 if listen else float("inf")
        self._lookup: Future[list[str]] | None = None
        self._asked_at = 0.0
        self._audited: set[str] = set()

    @property
    def is_settled(self) -> bool:
        """Whether it is known if the node listens."""
        return not self._listen or bool(self.address or self.problem)

    def advance(self, now: float) -> None:
        if not self._listen or now < self.wake_at:
            return
        if self._lookup is None:
            self._lookup, self._asked_at = start_resolving(self._listen), now
        if self._lookup.done():
            lookup, self._lookup, self.wake_at = self._lookup, None, now + _RETRY_S
            try:
                self._bind(lookup.result()[0])
            except OSError as error:
                self._explain(error)
        elif now - self._asked_at < _LOOKUP_PATIENCE_S:
            self.wake_at = now + DIAL_TICK_S
        else:
            self.wake_at = now + _RETRY_S
            self._wait_for("its name has not been resolved")

    def _bind(self, address: str) -> None:
        host, port = split_address(address)
        is_ipv6 = ":" in host
        family = socket.AF_INET6 if is_ipv6 else socket.AF_INET
        self.socket = socket.create_server(
            (host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=is_ipv6
        )
        self.socket.setblocking(False)
        # Connections inherit this. Without it the kernel holds megabytes for each that never reads.
        limit_unsent(self.socket, _UNSENT_BYTES)
        self.address = join_address(host, self.socket.getsockname()[1])
        if self.problem:
            self._audit(AuditRecord("listening", f"now listening on {self.address}"))
        self.problem, self.wake_at = None, float("inf")

    def _explain(self, error: OSError) -> None:
        if isinstance(error, socket.gaierror):
            self._wait_for(f"its name cannot be resolved ({error.strerror})")
        elif error.errno == errno.EADDRNOTAVAIL:
            self._wait_for("this machine does not have that address")
        else:
            cause = os.strerror(error.errno) if error.errno else error.strerror
            self._report("listen_failed", f"cannot listen on {self._listen}: {cause}")

    def _wait_for(self, cause: str) -> None:
        problem = f"not listening on {self._listen} yet: {cause}. The node keeps trying"
        self._report("listen_delayed", problem)

    def _report(self, kind: str, problem: str) -> None:
        self.problem = problem
        if problem not in self._audited:
            self._audited.add(problem)
            self._audit(AuditRecord(kind, problem))
