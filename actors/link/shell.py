"""The peer link's process."""

import math
import time
from contextlib import suppress
from threading import Event

import zmq

from ...journal.clock import Uptime
from ...model.admission import Inviter
from ...model.audit import AuditRecord
from ...model.errors import TooLargeError
from ...model.grants import RemoteClient
from ...model.limits import MAX_MESSAGE_BYTES
from ...model.units import format_size
from ...transport.directory.keys import format_key, load_keys
from ...transport.messages.carrying import OpenParcel, PlanParcel
from ...transport.messages.client import AwaitCopies, GetPeers, Sync
from ...transport.messages.envelope import Body, encode
from ...transport.messages.internal.writer import Settle
from ...transport.sockets import zeromq
from ...transport.sockets.connection import Connection
from ...transport.sockets.targets import ConnectionLostError
from ..heartbeat import Heartbeat
from ..process import Launch, join_broker
from ..roster_file import RosterFile
from .admissions import Admissions
from .core import Link
from .network.connections import Network
from .network.port import Port
from .outbox import Outbox

_TICK_S = 0.5
_BROKER_TURN_S = 0.02
_FAREWELL_S, _LAST_RECORDS_S = 0.02, 1.0
_NEEDS_ROSTER = GetPeers | Sync | AwaitCopies | Settle | OpenParcel | PlanParcel


class _Wires:
    def __init__(self, network: Network, broker: Connection, heartbeat: Heartbeat) -> None:
        self.send, self.key_of, self.close = network.send, network.key_of, network.close
        self.put, self.redial = network.put, network.redial
        self._broker, self._heartbeat = broker, heartbeat
        self.is_broken = False

    def to_broker(self, id: int, body: Body, client: RemoteClient | None) -> None:
        frame = encode(id, body, client)
        if len(frame) > MAX_MESSAGE_BYTES:
            raise TooLargeError(f"the limit for this message is {format_size(MAX_MESSAGE_BYTES)}.")
        self.is_broken |= not self._broker.send(frame)

    def audit(self, record: AuditRecord) -> None:
        self._heartbeat.audit(record)


class _Shell:
    def __init__(self, launch: Launch, heartbeat: Heartbeat) -> None:
        self._launch, self._heartbeat = launch, heartbeat
        self._keys = load_keys(launch.directory)
        self._roster = RosterFile(launch.directory)
        self._port = Port(launch.settings.listen, heartbeat.audit)

    def serve(self, broker: Connection) -> None:
        """Returns when the broker is lost, or the process is told to stop."""
        heartbeat, poller = self._heartbeat, zmq.Poller()
        network = Network(self._keys, self._port, poller)
        inviter = Inviter(self._launch.settings.name, format_key(self._keys.public))
        admissions = Admissions(self._launch.directory, inviter)
        wires = _Wires(network, broker, heartbeat)
        link = network.link = Link(
            self._roster.roster,
            self._launch.instance,
            Outbox(wires, time.monotonic, time.time, Uptime.of_this_machine()),
            lambda: [*filter(None, [self._roster.problem]), *network.problems()],
            inviter.name,
        )
        network.dial(self._roster.roster.peers)
        poller.register(broker.socket, zmq.POLLIN)
        reload_at = 0.0
        with suppress(ConnectionLostError):
            while not (heartbeat.stopping or wires.is_broken):
                heartbeat.turns += 1
                if (now := time.monotonic()) >= reload_at:
                    reload_at = now + _TICK_S
                    self._reload(network, is_retry_due=True)
                    link.condition.look(has_bad_settings=self._roster.problem is not None)
                self._receive(network, broker)
                wake_at = min(admissions.tend(link, now), link.tick(time.monotonic()), reload_at)
                # A greeting needs what the journal says of the peer, so the network waits for that.
                if link.mesh.holdings.is_known:
                    wake_at = min(wake_at, network.tend())
                    if self._port.is_settled:
                        heartbeat.ready(self._port.address)
                poller.poll(max(0, math.ceil((wake_at - time.monotonic()) * 1000)))
        link.shut_down("it is stopping" if heartbeat.stopping else "its broker is restarting")
        if heartbeat.stopping and link.mesh.holdings.is_known:
            with suppress(ConnectionLostError):
                _journal_records(link, broker)
        network.shut_down()

    def _receive(self, network: Network, broker: Connection) -> None:
        turn_ends_at = time.monotonic() + _BROKER_TURN_S
        while time.monotonic() < turn_ends_at:
            if not zeromq.is_readable(broker.socket):
                if not zeromq.is_connected(broker.socket):
                    raise ConnectionLostError
                break
            if envelope := broker.receive():
                if isinstance(envelope.body, _NEEDS_ROSTER):
                    self._reload(network)  # Whoever just edited the roster expects it to count.
                network.link.from_broker(envelope.id, envelope.body)
        if network.has_knock():
            self._reload(network)
        if network.link.mesh.holdings.is_known:
            network.receive()

    def _reload(self, network: Network, is_retry_due: bool = False) -> None:
        with self._heartbeat:
            changed = self._roster.changed(is_retry_due)
        if changed:
            network.link.configure(self._roster.roster)
            network.dial(self._roster.roster.peers)


def _journal_records(link: Link, broker: Connection) -> None:
    """What was learnt of peers in the last seconds would otherwise go with the process."""
    recorder, is_done = link.mesh.recorder, Event()
    recorder.flush(is_done.set)
    give_up_at = time.monotonic() + _LAST_RECORDS_S
    while (now := time.monotonic()) < give_up_at:
        recorder.tick(now)
        if is_done.is_set():
            return
        if envelope := broker.receive():
            link.from_broker(envelope.id, envelope.body)


def run(launch: Launch, heartbeat: Heartbeat) -> None:
    shell = _Shell(launch, heartbeat)
    while broker := join_broker(launch, heartbeat, _TICK_S):
        shell.serve(broker)
        broker.close()
    time.sleep(_FAREWELL_S)
