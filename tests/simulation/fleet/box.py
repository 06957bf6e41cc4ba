"""A node that can run for a year: it dozes, is switched off, and is backed up and restored.

An idle broker and writer tick several times a second, which no simulated year can afford. Here the
pause between their ticks grows with the time since they last had a message, so their idle timers
fire late. So does the timer on which a link journals what it has learnt. Its others are exact.
"""

from dataclasses import dataclass
from functools import partial
from math import inf

from simulation.disk import SimulatedDisk
from simulation.links import LinkedNode, LinkShell
from simulation.node import WRITER_TICK_S, BrokerShell, WriterShell
from simulation.witness import Witness
from tidelog.journal.backup import copy_journal
from tidelog.transport.messages.client import Publish
from tidelog.transport.messages.internal.writer import GetOutlook, Prospects

_PING_BYTES = 8
_IDLE_S, _DOZE = 0.15, 10


def doze_s(idle_s):
    return _DOZE * idle_s if idle_s > _IDLE_S else 0


class DozingBroker(BrokerShell):
    """It also times its answers to publishes."""

    def __init__(self, node):
        self._stirred_at, self._unanswered = node.world.now, {}
        super().__init__(node)

    def _handle(self, address, envelope):
        body = envelope.body
        if not isinstance(body, Prospects):  # Its own timer asked for that.
            self._stirred_at = self.world.now
        if isinstance(body, Publish):
            self._unanswered[address, envelope.id] = self.world.now
        super()._handle(address, envelope)

    def _send(self, address, id, body):
        if (asked_at := self._unanswered.pop((address, id), None)) is not None:
            self.node.slowest_answer_s = max(self.node.slowest_answer_s, self.world.now - asked_at)
        super()._send(address, id, body)

    def _tick_s(self):
        core = self.core
        is_idle = core._path.is_at_rest and all(t.name == "follow" for t in core._tasks.requests())
        return max(super()._tick_s(), doze_s(self.world.now - self._stirred_at) * is_idle)


class DozingWriter(WriterShell):
    def __init__(self, node):
        self._stirred_at, self._tick_at = node.world.now, inf
        super().__init__(node)

    def on_message(self, envelope):
        if not isinstance(envelope.body, GetOutlook):
            self._stirred_at = self.world.now
            self._plan_tick()
        super().on_message(envelope)

    def _plan_tick(self):
        at = self.world.now + max(WRITER_TICK_S, doze_s(self.world.now - self._stirred_at))
        if at < self._tick_at:
            self._tick_at = at
            self.world.at(at, self.run, self._tick_if_planned, at)

    def _tick_if_planned(self, at):
        if at == self._tick_at:
            self._tick_at = inf
            self._tick()


class DozingLink(LinkShell):
    def on_join(self):
        self._stirred_at = self.world.now
        super().on_join()
        recorder = self.core.mesh.recorder
        recorder.tick = partial(self._tick_recorder, recorder.tick)

    def _tick_recorder(self, tick, now):
        return max(tick(now), now + doze_s(now - self._stirred_at))

    def on_message(self, envelope):
        self._stirred_at = self.world.now
        super().on_message(envelope)

    def on_frame(self, wire, frame):
        if len(frame) > _PING_BYTES:
            self._stirred_at = self.world.now
        super().on_frame(wire, frame)


@dataclass
class Backup:
    disk: SimulatedDisk
    witness: Witness


class Box(LinkedNode):
    shells = LinkedNode.shells | {
        "broker": DozingBroker,
        "writer": DozingWriter,
        "peer-link": DozingLink,
    }

    def __init__(self, world, settings, is_old=False):
        super().__init__(world, settings, is_old)
        self.is_on = False
        self.slowest_answer_s = 0.0
        self.ledger = []

    def _start(self, role):
        if self.is_on:
            super()._start(role)

    def switch_on(self):
        if not self.is_on:
            self.is_on, self.booted_at = True, self.world.now
            self.start()

    def switch_off(self):
        self.is_on = False
        self.cut_power()

    def reboot(self):
        self.switch_off()
        self.switch_on()

    def back_up(self):
        copy = SimulatedDisk(self.world.random)
        committed = self.actors["broker"].core._services.committed.end
        copy_journal(self.disk, copy, committed, lambda done, total: None)
        copy.removed = dict(self.disk.removed)
        return Backup(copy, self.witness.fork())

    def restore(self, backup):
        self.switch_off()
        self.disk, self.witness, self.ledger = backup.disk, backup.witness, []
        self.disk.step = self._disk_step
        self.switch_on()
