"""A `Link` with no sockets: each step hands it one thing, and returns all that came out."""

from dataclasses import dataclass

from tidelog.actors.link.core import Link
from tidelog.actors.link.outbox import Outbox
from tidelog.journal.clock import Uptime
from tidelog.model.errors import NodeUnavailableError
from tidelog.model.grants import Peer, RemoteClient, Roster
from tidelog.transport.messages.client import Events
from tidelog.transport.messages.envelope import Body, decode, encode
from tidelog.transport.messages.peer import Batches

INSTANCE = 7
NO_ROOM = "there is no room."


@dataclass(frozen=True)
class Sent:
    connection: int
    id: int
    body: Body


@dataclass(frozen=True)
class Put:
    connection: int
    frame: bytes


@dataclass(frozen=True)
class Redialled:
    name: str


@dataclass(frozen=True)
class Closed:
    connection: int


@dataclass(frozen=True)
class ToBroker:
    id: int
    body: Body
    client: RemoteClient | None = None


@dataclass(frozen=True)
class Audited:
    kind: str
    message: str


def roster(*parties):
    peers = tuple(party for party in parties if isinstance(party, Peer))
    return Roster(peers, tuple(party for party in parties if party not in peers))


def _copy(body):
    """As on a wire, so that neither side sees what the other later does to a message."""
    return decode(encode(0, body)).body


class RecordingWires:
    def __init__(self):
        self.effects, self.keys = [], {}
        self.largest_page = float("inf")

    def send(self, connection, id, body):
        if isinstance(body, Events | Batches) and len(encode(id, body)) > self.largest_page:
            raise NodeUnavailableError(NO_ROOM)
        self.effects.append(Sent(connection, id, _copy(body)))
        return len(encode(id, body))

    def put(self, connection, frame):
        self.effects.append(Put(connection, frame))

    def redial(self, name):
        self.effects.append(Redialled(name))

    def key_of(self, connection):
        return self.keys[connection]

    def close(self, connection):
        self.effects.append(Closed(connection))

    def to_broker(self, id, body, client):
        self.effects.append(ToBroker(id, _copy(body), client))

    def audit(self, record):
        self.effects.append(Audited(record.kind, record.message))


class LinkScript:
    """The link ticks only when told to, so a step's effects are that step's alone."""

    def __init__(self, *parties):
        self.now, self.problems, self.wires = 0.0, [], RecordingWires()
        uptime = Uptime(bytes(16), lambda: self.now)
        outbox = Outbox(self.wires, lambda: self.now, lambda: 1e9 + self.now, uptime)
        self.link = Link(roster(*parties), INSTANCE, outbox, lambda: self.problems)

    def effects(self):
        effects, self.wires.effects = self.wires.effects, []
        return effects

    def configure(self, *parties):
        self.link.configure(roster(*parties))
        return self.effects()

    def open(self, connection, party, dialled=False):
        self.wires.keys[connection] = party.key
        self.link.opened(connection, party.key, dialled)
        return self.effects()

    def receive(self, connection, id, body, size=0):
        self.link.heard(connection, size)
        self.link.received(connection, id, _copy(body), size)
        return self.effects()

    def frame(self, connection, frame):
        self.link.heard(connection, len(frame))
        if self.link.has_pipe(connection):
            self.link.frame_received(connection, frame)
        return self.effects()

    def refuse(self, connection, id, error):
        self.link.refused(connection, id, error)
        return self.effects()

    def close(self, connection):
        self.link.closed(connection, "the connection ended")
        return self.effects()

    def from_broker(self, id, body):
        self.link.from_broker(id, _copy(body))
        return self.effects()

    def tick(self, after_s=0.0):
        self.now += after_s
        self.link.tick(self.now)
        return self.effects()

    def shut_down(self, reason):
        self.link.shut_down(reason)
        return self.effects()
