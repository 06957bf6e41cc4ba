"""The broker's process. Clients and actors share one socket, so its loop is one blocking read."""

import secrets
import time

from ...journal.disk import LocalDisk
from ...model.audit import AuditRecord
from ...transport.messages.client import Failure, Publish
from ...transport.messages.envelope import Body, UnreadableError, decode, encode
from ...transport.messages.internal import Appended, Fence
from ...transport.sockets import zeromq
from ...transport.sockets.spin import Spinner
from ..heartbeat import Heartbeat
from ..process import Launch
from . import fence
from .core import BUSY_TICK_S, Broker
from .outbox import FENCE, SUPERVISOR
from .write_path import Clocks

_WRITES = (Publish, Appended)
_FAREWELL_S = 0.05
"""A client discards what it has not read when its connection ends, so the last replies get time."""


def run(launch: Launch, heartbeat: Heartbeat) -> None:
    socket = zeromq.serve_locally(launch.directory, "broker")
    socket.bind(fence.ENDPOINT)
    fence_writer = fence.FenceWriter(LocalDisk(launch.directory.path))

    def send(address: bytes, id: int, body: Body) -> None:
        if address is SUPERVISOR and isinstance(body, AuditRecord):
            heartbeat.audit(body)
        elif address is FENCE and isinstance(body, Fence):
            fence_writer.fence(body.group)
        else:
            zeromq.send_to(socket, address, encode(id, body))

    epoch = secrets.randbits(63) or 1
    broker = Broker(launch.settings, epoch, send, Clocks(time.monotonic, time.time))
    spinner, tick_at, wait_s = Spinner(socket), 0.0, 0.0
    handled: type | None = None
    while not (heartbeat.stopping and broker.drain()):
        now = time.monotonic()
        if now >= tick_at:
            tick_at = now + BUSY_TICK_S / 2
            heartbeat.turns += 1
            broker.tick(now)
            if broker.is_ready:
                heartbeat.ready()
        if wait_s != (wanted_s := broker.tick_s(now)):
            wait_s, socket.rcvtimeo = wanted_s, int(wanted_s * 1000)
        spinner.before_receiving(handled)
        received, handled = zeromq.receive_from(socket), None
        spinner.after_receiving()
        if received:
            address, frame = received
            try:
                envelope = decode(frame)
            except UnreadableError as error:
                send(address, error.id, Failure.of(error))
            else:
                # A replay has more use for the core than a wait has.
                if isinstance(envelope.body, _WRITES):
                    handled = type(envelope.body)
                broker.handle(address, envelope)
    time.sleep(_FAREWELL_S)
