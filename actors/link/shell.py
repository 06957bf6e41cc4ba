"""The peer link's process."""

import math
import time
from contextlib import suppress

import zmq

from ...model.audit import AuditRecord
from ...model.errors import InvalidConfigError
from ...model.grants import RemoteClient, Roster
from ...transport.directory.config import load_roster
from ...transport.directory.keys import load_keys
from ...transport.directory.layout import NodeDirectory
from ...transport.messages.client import GetPeers, Sync
from ...transport.messages.envelope import Body, encode
from ...transport.sockets import zeromq
from ...transport.sockets.connection import Connection
from ...transport.sockets.targets import ConnectionLostError
from ..heartbeat import Heartbeat
from ..process import Launch, join_broker
from .core import Link
from .network import Network
from .outbox import Outbox

_TICK_S = 0.5
_MESSAGES_PER_TURN = 256
_FAREWELL_S = 0.02


class _RosterFile:
    """Notices edits to the settings file. A bad edit leaves the last good roster in force."""

    def __init__(self, directory: NodeDirectory) -> None:
        self._directory = directory
        self._stamp: object = self
        self.roster = Roster()
        self.problem: str | None = None

    def changed(self) -> bool:
        stamp = None
        with suppress(OSError):
            stat = self._directory.config_file.stat()
            stamp = stat.st_ino, stat.st_mtime_ns, stat.st_size
        if stamp == self._stamp:
            return False
        self._stamp = stamp
        try:
            self.roster, self.problem = load_roster(self._directory), None
        except InvalidConfigError as error:
            self.problem = str(error)
        return True


class _Wires:
    def __init__(self, network: Network, broker: Connection, heartbeat: Heartbeat) -> None:
        self.send, self.close = network.send, network.close
        self._broker, self._heartbeat = broker, heartbeat
        self.is_broken = False

    def to_broker(self, id: int, body: Body, client: RemoteClient | None) -> None:
        self.is_broken |= not self._broker.send(encode(id, body, client))

    def audit(self, record: AuditRecord) -> None:
        self._heartbeat.audit(record)


class _Shell:
    def __init__(self, launch: Launch, heartbeat: Heartbeat) -> None:
        self._launch, self._heartbeat = launch, heartbeat
        self._poller = zmq.Poller()
        self._roster = _RosterFile(launch.directory)
        self._network = Network(load_keys(launch.directory), launch.settings.listen, self._poller)

    def serve(self, broker: Connection) -> None:
        """Returns when the broker is lost, or the process is told to stop."""
        network, heartbeat = self._network, self._heartbeat
        wires = _Wires(network, broker, heartbeat)
        outbox = Outbox(wires, time.monotonic, time.time)
        link = network.link = Link(self._roster.roster, self._launch.instance, outbox)
        link.roster_problem = self._roster.problem
        self._poller.register(broker.socket, zmq.POLLIN)
        reload_at = 0.0
        with suppress(ConnectionLostError):
            while not (heartbeat.stopping or wires.is_broken):
                heartbeat.turns += 1
                if (now := time.monotonic()) >= reload_at:
                    reload_at = now + _TICK_S
                    self._reload(link)
                self._receive(link, broker)
                now = time.monotonic()
                wake_at = min(link.tick(now), network.tend(), reload_at)
                if link.mesh.holdings.is_known:
                    heartbeat.ready(network.address)
                self._poller.poll(max(0, math.ceil((wake_at - now) * 1000)))
        self._poller.unregister(broker.socket)
        link.shut_down("it is stopping" if heartbeat.stopping else "its broker is restarting")
        network.forget_all()

    def _receive(self, link: Link, broker: Connection) -> None:
        for _ in range(_MESSAGES_PER_TURN):
            if not zeromq.is_readable(broker.socket):
                if not zeromq.is_connected(broker.socket):
                    raise ConnectionLostError
                break
            if envelope := broker.receive():
                if isinstance(envelope.body, GetPeers | Sync):
                    self._reload(link)  # Whoever just edited the roster expects it to count.
                link.from_broker(envelope.id, envelope.body)
        if self._network.has_knock():
            self._reload(link)
        self._network.receive()

    def _reload(self, link: Link) -> None:
        with self._heartbeat:
            changed = self._roster.changed()
        if changed:
            link.configure(self._roster.roster)
            link.roster_problem = self._roster.problem
            self._network.dial(self._roster.roster.peers)


def run(launch: Launch, heartbeat: Heartbeat) -> None:
    shell = _Shell(launch, heartbeat)
    while broker := join_broker(launch, heartbeat, _TICK_S):
        shell.serve(broker)
        broker.close()
    time.sleep(_FAREWELL_S)
