"""An actor's line to its supervisor: heartbeats, audit records, and the reason that it must stop.

A thread sends them, so that an actor that waits for the disk can still say so. The thread beats
only while the actor's loop turns or waits for the disk; a hung loop falls silent, and is replaced.
"""

import os
import queue
import threading
import time
from contextlib import suppress
from typing import Literal

from ..model.audit import AuditRecord
from ..model.errors import NodeUnavailableError, TidelogError
from ..transport.directory.layout import NodeDirectory
from ..transport.messages.client import Done, Failure
from ..transport.messages.envelope import Body, encode
from ..transport.messages.internal.broker import Role
from ..transport.messages.internal.supervisor import Beat, Fatal
from ..transport.sockets.connection import Connection
from ..transport.sockets.targets import ConnectionLostError, Local, for_actors

BEAT_INTERVAL_S = 1.0
_QUEUED_RECORDS = 1000


class Heartbeat:
    """As a context manager, it marks a wait for the disk."""

    def __init__(self, directory: NodeDirectory, role: Role, supervisor_pid: int) -> None:
        self._target = Local(directory, for_actors("supervisor"))
        self._role = role
        self._supervisor_pid = supervisor_pid
        self._outgoing: queue.Queue[Body | None] = queue.Queue(_QUEUED_RECORDS)
        self._connection: Connection | None = None
        self._dropped = 0
        self._waiting = False
        self._is_ready = False
        self._address: str | None = None
        self.turns = 0
        """The actor's loop adds one each time that it goes round."""
        self.stopping = False
        """Set by SIGTERM."""
        self._thread = threading.Thread(target=self._run, name="heartbeat", daemon=True)
        self._thread.start()

    def __enter__(self) -> None:
        self._waiting = True

    def __exit__(self, *_: object) -> None:
        self._waiting = False
        self.turns += 1

    def ready(self, address: str | None = None) -> None:
        """`address` is where the actor listens, once it does."""
        if not self._is_ready or address != self._address:
            self._is_ready, self._address = True, address
            self._put(self._beat("running"))

    def audit(self, record: AuditRecord) -> None:
        self._put(record)

    def fatal(self, error: TidelogError) -> None:
        self._outgoing.put(Fatal(Failure.of(error)))

    def close(self) -> None:
        with suppress(queue.Full):
            self._outgoing.put(None, timeout=1)
        self._thread.join(2)

    def _put(self, body: Body) -> None:
        try:
            self._outgoing.put_nowait(body)
        except queue.Full:
            self._dropped += 1

    def _beat(self, state: Literal["starting", "running", "stalled"]) -> Beat:
        dropped, self._dropped = self._dropped, 0
        return Beat(self._role, os.getpid(), state, self._address, dropped)

    def _run(self) -> None:
        turns, beat_at = -1, time.monotonic() + BEAT_INTERVAL_S
        while os.getppid() == self._supervisor_pid:
            with suppress(queue.Empty):
                body = self._outgoing.get(timeout=max(0.0, beat_at - time.monotonic()))
                if body is None:
                    self._flush()
                    return
                self._send(body)
            if time.monotonic() >= beat_at:
                beat_at = time.monotonic() + BEAT_INTERVAL_S
                if self.turns != turns:
                    turns = self.turns
                    self._send(self._beat("running" if self._is_ready else "starting"))
                elif self._waiting:
                    self._send(self._beat("stalled"))
        os._exit(1)  # No actor outlives its supervisor.

    def _flush(self) -> None:
        """The supervisor answers in order, so its reply means that it has all that came before."""
        if self._connection and self._connection.send(encode(1, Done())):
            with suppress(ConnectionLostError):
                while not self._connection.receive():
                    pass

    def _send(self, body: Body) -> None:
        with suppress(NodeUnavailableError):
            self._connection = self._connection or Connection(self._target).dial()
            if self._connection.send(encode(0, body)):
                return
            self._connection.close()
        self._connection = None
        self._dropped += isinstance(body, AuditRecord)
