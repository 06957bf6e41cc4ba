"""Many peers in one process, because a thousand whole nodes do not fit on one machine.

Each is the product's own link, with its own key and CURVE connection, so a hub cannot tell it from
a node. Only its broker is a stand-in, which keeps the journal in a list.
"""

import math
import random
import time
from collections import deque
from datetime import UTC, datetime
from multiprocessing.connection import Connection

import zmq
from events import TYPE
from msgspec import msgpack

from tidelog.actors.link.core import Link
from tidelog.actors.link.network.connections import Network
from tidelog.actors.link.network.port import Port
from tidelog.actors.link.outbox import Outbox
from tidelog.client import Event
from tidelog.journal.clock import Uptime
from tidelog.model.batch import Batch
from tidelog.model.cursor import Cursor
from tidelog.model.grants import Peer, Roster
from tidelog.model.payload import Payload
from tidelog.model.ranges import Inventory
from tidelog.transport.directory.keys import KeyPair
from tidelog.transport.messages.envelope import Body
from tidelog.transport.messages.internal.broker import Cancel
from tidelog.transport.messages.internal.link import Feed, Follow, Past, Store
from tidelog.transport.messages.internal.reader import ReadBatches
from tidelog.transport.messages.peer import Batches

MOST_SPOKES = 250
"""In a process. Each takes three of the 1,023 sockets that ZeroMQ allows."""


class Broker:
    """Every batch is one event, so a batch's place in the list gives its place in the journal."""

    def __init__(self) -> None:
        self.origin_id = random.getrandbits(63)
        self.batches: list[Batch] = []
        self.answers: deque[tuple[int, Body]] = deque()
        self._past: Past | None = Past(head=Cursor(0, self.origin_id), epoch=self.origin_id)
        self._fed = 0
        self._follower: int | None = None

    def ask(self, id: int, body: Body, _client: None) -> None:
        match body:
            case Follow(wait=True) if not self._past and self._fed == len(self.batches):
                self._follower = id
            case Follow():
                self._feed(id)
            case Store():
                self.batches += body.batches
                self._feed(id)
            case ReadBatches():
                wanted = msgpack.decode(body.wanted, type=Inventory)
                page = [b for b in self.batches[body.after : body.until] if wanted.has_any(*b.span)]
                self.answers.append((id, Batches(msgpack.encode(page), body.until, False)))
            case _:
                assert isinstance(body, Cancel), body

    def commit(self, batch: Batch) -> None:
        self.batches.append(batch)
        if self._follower is not None:
            self._feed(self._follower)
            self._follower = None

    def _feed(self, id: int) -> None:
        news = Inventory.of(batch.span for batch in self.batches[self._fed :])
        self.answers.append((id, Feed(len(self.batches), news, past=self._past)))
        self._fed, self._past = len(self.batches), None


class Spoke:
    """It is also its link's wires, and its network's view of the poller that all share."""

    def __init__(self, keys: KeyPair, hub: Peer, poller: zmq.Poller, owners: dict) -> None:
        self._channel, self._poller, self._owners = hub.send[0], poller, owners
        self.broker, self.published, self.wake_at = Broker(), 0, 0.0
        self.modify, self.unregister = poller.modify, poller.unregister
        network = self._network = Network(keys, Port(None, print), self)
        self.send, self.put, self.redial = network.send, network.put, network.redial
        self.key_of, self.close = network.key_of, network.close
        self.to_broker, self.audit = self.broker.ask, print
        outbox = Outbox(self, time.monotonic, time.time, Uptime.of_this_machine())
        network.link = Link(Roster((hub,)), random.getrandbits(63), outbox)
        self._settle()
        network.dial([hub])

    def register(self, socket: zmq.Socket, flags: int) -> None:
        self._owners[socket] = self
        self._poller.register(socket, flags)

    def publish(self, value: dict, about: str) -> None:
        self.published += 1
        origin_id, event = self.broker.origin_id, Event(value, type=TYPE, subject=about)
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        payload = Payload.of([event], f"{origin_id:x}{self.published:06}", now).encode()
        self.broker.commit(Batch(self._channel, origin_id, "spoke", self.published, 1, payload))
        self.turn()

    def turn(self) -> None:
        self._network.receive()
        self.wake_at = min(self._settle(), self._network.tend())

    def _settle(self) -> float:
        link, answers = self._network.link, self.broker.answers
        while True:
            while answers:
                link.from_broker(*answers.popleft())
            wake_at = link.tick(time.monotonic())
            if not answers:
                return wake_at


def run_spokes(parties: list[tuple[KeyPair, Peer]], orders: Connection) -> None:
    """An order is a spoke's number and a reading to publish, or None to ask how many each took."""
    poller, owners = zmq.Poller(), {}
    poller.register(orders.fileno(), zmq.POLLIN)
    spokes = [Spoke(keys, hub, poller, owners) for keys, hub in parties]
    while True:
        wait_s = min(1, min(spoke.wake_at for spoke in spokes) - time.monotonic())
        ready = {owners.get(socket) for socket, _ in poller.poll(max(0, math.ceil(wait_s * 1000)))}
        now = time.monotonic()
        for spoke in spokes:
            if spoke in ready or now >= spoke.wake_at:
                spoke.turn()
        while orders.poll():
            if order := orders.recv():
                spokes[order[0]].publish(*order[1])
            else:
                orders.send([len(spoke.broker.batches) - spoke.published for spoke in spokes])
