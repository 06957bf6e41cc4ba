"""The broker's process."""

import secrets
import time

from ...journal.clock import Uptime
from ...journal.disk import LocalDisk
from ...model.audit import AuditRecord
from ...transport.messages.client import Failure, Publish
from ...transport.messages.envelope import UnreadableError, decode, encode
from ...transport.messages.internal.writer import Appended, Fence
from ...transport.sockets.local_server import Incoming, LocalServer
from ...transport.sockets.spin import Spinner
from ..heartbeat import Heartbeat
from ..process import Launch
from . import fence
from .core import BUSY_TICK_S, Broker, Surroundings
from .outbox import FENCE, SUPERVISOR, Send

_WRITES = (Publish, Appended)
_MESSAGES_FIRST_S = 0.002
"""After each slice of a task, messages have the loop to themselves for up to this long."""
_FAREWELL_S = 0.05
"""An actor discards what it has not read when its connection ends, so the last replies get time."""


class _Shell:
    def __init__(self, launch: Launch, heartbeat: Heartbeat) -> None:
        self._heartbeat = heartbeat
        server = self._server = LocalServer(launch.directory, "broker")
        server.actors.bind(fence.ENDPOINT)
        self._fence_writer = fence.FenceWriter(LocalDisk(launch.directory.path))
        surroundings = Surroundings(
            time.monotonic,
            time.time,
            server.room,
            server.most_clients,
            server.problems,
            Uptime.of_this_machine().seconds,
        )
        self._broker = Broker(launch.settings, secrets.randbits(63) or 1, surroundings)

    def run(self) -> None:
        broker, heartbeat, server = self._broker, self._heartbeat, self._server
        spinner, tick_at, work_at = Spinner(server.has_input), 0.0, 0.0
        handled: type | None = None
        while not (heartbeat.stopping and broker.drain()):
            now = time.monotonic()
            if now >= tick_at:
                tick_at = now + BUSY_TICK_S / 2
                heartbeat.turns += 1
                self._perform(broker.tick(now))
                if broker.is_ready:
                    heartbeat.ready()
            if not broker.has_work:
                spinner.before_receiving(handled)
                incoming, handled = server.receive(broker.tick_s(now)), None
                spinner.after_receiving()
            elif now >= work_at or not (incoming := server.receive(0)):
                self._perform(broker.work())
                work_at = time.monotonic() + _MESSAGES_FIRST_S
                continue
            if incoming:
                handled = self._handle(incoming)
        time.sleep(_FAREWELL_S)
        server.close()

    def _handle(self, incoming: Incoming) -> type | None:
        """Returns the kind of message, if it is one to spin after."""
        address, frame = incoming
        if frame is None:
            self._perform(self._broker.gone(address))
            return None
        try:
            envelope = decode(frame)
        except UnreadableError as error:
            self._perform([Send(address, error.id, Failure.of(error))])
            return None
        self._perform(self._broker.handle(address, envelope))
        # A replay has more use for the core than a wait has.
        return type(envelope.body) if isinstance(envelope.body, _WRITES) else None

    def _perform(self, sends: list[Send]) -> None:
        for send in sends:
            if send.address is SUPERVISOR and isinstance(send.body, AuditRecord):
                self._heartbeat.audit(send.body)
            elif send.address is FENCE and isinstance(send.body, Fence):
                self._fence_writer.fence(send.body.group)
            else:
                self._server.send(send.address, encode(send.id, send.body))


def run(launch: Launch, heartbeat: Heartbeat) -> None:
    _Shell(launch, heartbeat).run()
