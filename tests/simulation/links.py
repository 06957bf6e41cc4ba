"""Peer links: the real state machine in a simulated shell, on lines of any rate and delay."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from simulation.node import Member, Node
from tidelog.actors.link.core import Link
from tidelog.actors.link.outbox import Outbox
from tidelog.actors.link.pipe.meter import HANDSHAKE_BYTES, cost
from tidelog.actors.link.pipe.pipe import is_frame
from tidelog.actors.link.redial import Redial
from tidelog.journal.clock import Uptime
from tidelog.model.batch import Batch
from tidelog.model.grants import Peer, Roster
from tidelog.model.policies import Policy
from tidelog.model.run import OpenRun
from tidelog.transport.messages.envelope import UnreadableError, decode, encode
from tidelog.transport.messages.peer import Greet
from tidelog.transport.sockets import fragments

CURVE_BYTES = 35
HANDSHAKE_ROUND_TRIPS = 4


@dataclass
class Line:
    """What lies between two nodes. Its buffers have no end, as a modem's seem not to."""

    rate: float = 1e8
    """Bytes a second, each way."""
    delay_s: float = 0.001
    is_up: bool = True
    carried: int = 0
    """TCP payload, both ways, that has arrived."""
    log: list = field(default_factory=list)
    """When each frame left, and its bytes with the estimate for headers."""
    wires: list = field(default_factory=list)
    dials: int = 0
    opened_at: list = field(default_factory=list)

    def cut(self):
        """Both ends hear of it, and all that was on its way is lost."""
        for wire in self.forget():
            wire.world.after(0, wire.shell.run, wire.shell.on_closed, wire)

    def forget(self):
        """As a NAT does: no one hears of it."""
        wires, self.wires = self.wires, []
        for wire in wires:
            wire.is_lost = True
        return wires


class Wire:
    """One end of a connection."""

    def __init__(self, shell, line, far):
        self.shell, self.world, self.line, self.far = shell, shell.world, line, far
        self.number, self.joiner = next(shell.numbers), fragments.Joiner()
        self.other, self.is_lost, self._free_at = None, False, 0.0
        shell.wires[self.number], shell.fars[far.name] = self, far
        shell.ends.append(self)
        line.wires.append(self)

    def put(self, frame):
        self.line.log.append((self.world.now, cost(len(frame))))
        self._carry(len(frame) + CURVE_BYTES, self.other.shell.on_frame, frame)

    def close(self):
        self.shell.ends.remove(self)
        del self.shell.wires[self.number]
        self._carry(0, self.other.shell.on_closed)

    def _carry(self, size, action, *arguments):
        def arrive():
            if not self.is_lost:
                self.line.carried += size
                self.other.shell.run(action, self.other, *arguments)

        self._free_at = max(self._free_at, self.world.now) + size / self.line.rate
        self.world.at(self._free_at + self.line.delay_s, arrive)


class LinkShell(Member):
    role = "peer-link"

    def __init__(self, node):
        super().__init__(node)
        self.core = None
        self.wires, self.fars, self.numbers = {}, {}, itertools.count(1)
        self._dialled, self._redials = {}, {}
        self._tick_at = float("inf")
        self.audit = node.audit.append

    def on_join(self):
        node = self.node
        uptime = Uptime(node.boots.to_bytes(16), lambda: self.world.now - node.booted_at)
        outbox = Outbox(self, self.world.clock, lambda: self.world.now + node.clock_error, uptime)
        self.core = Link(node.roster(), node.boots, outbox)
        self.core.mesh._store = partial(self._note_source, self.core.mesh._store)
        self._dialled = {}
        self._redials = {other.name: Redial(self.world.random.random) for other in node.dials}
        self.tick()

    def _note_source(self, store, session, lane, batches):
        for one in batches:
            own = [one] if isinstance(one, Batch) else [e.batch for e in OpenRun(one.run).entries()]
            for batch in own:
                self.fars[session.peer.key].served[batch.span].append(self.node)
        store(session, lane, batches)

    def on_lost(self):
        self.core.shut_down("its broker is restarting")
        self.core = None
        for wire in list(self.wires.values()):
            wire.close()

    def on_message(self, envelope):
        self.core.from_broker(envelope.id, envelope.body)
        self.tick()

    def on_frame(self, wire, frame):
        if wire.number not in self.wires:
            return
        self.core.heard(wire.number, len(frame))
        if is_frame(frame) and self.core.has_pipe(wire.number):
            self.core.frame_received(wire.number, frame)
        else:
            try:
                self._on_fragment(wire, frame)
            except UnreadableError as error:
                self.core.refused(wire.number, error.id, error)
        if self._dialled.get(wire.far.name) is wire and self.core.is_working(wire.number):
            self._redials[wire.far.name].worked()
        self.tick()

    def _on_fragment(self, wire, fragment):
        if message := wire.joiner.add(fragment):
            envelope = decode(message)
            if isinstance(envelope.body, Greet) and (self.node.is_old or wire.far.is_old):
                envelope.body = replace(envelope.body, features=(), opening=None)
            self.core.received(wire.number, envelope.id, envelope.body)

    def on_closed(self, wire):
        if wire.number in self.wires:
            self.close(wire.number)
            self.core.closed(wire.number, "closed")
            self.tick()

    # What the link does to the world

    def to_broker(self, id, body, client):
        Member.send(self, id, body, client)

    def send(self, connection, id, body):
        message = encode(id, body)
        for fragment in fragments.split(message):
            self.put(connection, fragment)
        return len(message)

    def put(self, connection, frame):
        if wire := self.wires.get(connection):
            wire.put(frame)

    def close(self, connection):
        if wire := self.wires.get(connection):
            wire.close()
            if self._dialled.get(wire.far.name) is wire:
                self._failed(wire.far)

    def redial(self, name):
        if name in self._redials:
            self._redials[name].urge(self.world.now)

    # Time and dialling

    def tick(self, planned=None):
        if not self.core or planned not in (None, self._tick_at):
            return
        at = min(self.core.tick(self.world.now), self._dial())
        at = max(at, self.world.now + 0.0002)
        if planned is not None or not self.world.now < self._tick_at <= at:
            self._tick_at = at
            self.world.at(at, self.run, self.tick, at)

    def _dial(self):
        if not self.core.mesh.holdings.is_known:
            return float("inf")
        away = [other for other in self.node.dials if other.name not in self._dialled]
        for other in away:
            if self.world.now >= self._redials[other.name].at:
                self._dialled[other.name], line = None, self.node.lines[other]
                line.dials += 1
                took_s = 2 * HANDSHAKE_ROUND_TRIPS * line.delay_s + HANDSHAKE_BYTES / line.rate
                self.after(took_s, self._connect, other, self.core)
        times = (self._redials[o.name].at for o in away if o.name not in self._dialled)
        return min(times, default=float("inf"))

    def _connect(self, other, core):
        if core is not self.core:
            return
        far, line = other.actors["peer-link"], self.node.lines[other]
        if line.is_up and far.alive and far.core and far.core.mesh.holdings.is_known:
            near_end, far_end = Wire(self, line, other), Wire(far, line, self.node)
            near_end.other, far_end.other = far_end, near_end
            self._dialled[other.name] = near_end
            line.opened_at.append(self.world.now)
            far.core.opened(far_end.number, self.node.name, dialled=False)
            self.core.opened(near_end.number, other.name, dialled=True)
        else:
            self._failed(other)
        self.tick()

    def _failed(self, other):
        del self._dialled[other.name]
        if self.core:
            self._redials[other.name].failed(self.core.ping_s(other.name), self.world.now)


class LinkedNode(Node):
    shells = Node.shells | {"peer-link": LinkShell}

    def __init__(self, world, settings, is_old=False):
        """An old one speaks only what release 1 does."""
        super().__init__(world, settings)
        self.is_old, self.booted_at = is_old, 0.0
        self.peers, self.lines, self.dials, self.priorities = {}, {}, [], {}
        self.served = defaultdict(list)
        """For a batch's span, the nodes that had it from this one."""

    def roster(self):
        priorities = tuple(Policy(*item) for item in self.priorities.items())
        return Roster(tuple(self.peers.values()), (), priorities + super().roster().policies)

    def set_priority(self, pattern, priority):
        self.priorities[pattern] = priority
        if (shell := self.actors.get("peer-link")) and shell.alive and shell.core:
            shell.run(shell.core.configure, self.roster())
            shell.run(shell.tick)

    def cut_power(self, down_s=None):
        super().cut_power(down_s)
        self.booted_at = self.world.now + (down_s or 0)


def connect(one, other, line=None, **fields):
    """`one` dials, and has the fields of a `Peer` that are given. Call it before they start."""
    if one is not other and other not in one.dials:
        one.dials.append(other)
        one.lines[other] = other.lines[one] = one.lines.get(other) or line or Line()
        everything = {"send": ("*",), "receive": ("*",)}
        one.peers[other] = Peer(other.name, other.name, "far:1", **everything | fields)
        other.peers.setdefault(one, Peer(one.name, one.name, **everything))
    return one.lines.get(other)
