"""A node whose actors are the real state machines, in simulated shells."""

import errno
import itertools
import re
from collections import Counter

from simulation.disk import SimulatedDisk, failure
from simulation.witness import Witness
from simulation.world import End, Killed, Process, join
from tidelog.actors.broker.core import Broker, Surroundings
from tidelog.actors.broker.fence import write_fence
from tidelog.actors.broker.outbox import FENCE, SUPERVISOR
from tidelog.actors.reader.reader import Reader
from tidelog.actors.writer.writer import Writer
from tidelog.journal.clock import Uptime
from tidelog.journal.journal import Journal
from tidelog.model.batch import Entry
from tidelog.model.grants import Roster
from tidelog.model.payload import decode_payload
from tidelog.transport.messages.envelope import PROTOCOL, Envelope
from tidelog.transport.messages.internal.broker import Join
from tidelog.transport.messages.internal.writer import Append, Fenced

LOCAL_LATENCY = 0.001
WRITER_TICK_S = 0.2
_NOTICED_S = 1.0


class Actor(Process):
    def __init__(self, node):
        super().__init__(node.world)
        self.node = node

    def run(self, action, *arguments):
        self.node.running = self
        super().run(action, *arguments)


class BrokerShell(Actor):
    def __init__(self, node):
        super().__init__(node)
        self._addresses, self._numbers = {}, itertools.count()
        surroundings = Surroundings(self.world.clock, lambda: self.world.now + node.clock_error)
        self.core = Broker(node.settings, self.world.random.getrandbits(63), surroundings)
        self._tick_at, self._fence_at = float("inf"), 0.0
        self._is_working = False
        self._plan_tick()

    def accept(self, other):
        address = b"%d" % next(self._numbers)
        self._addresses[address] = end = End(
            self,
            lambda envelope: self._handle(address, envelope),
            lambda: self._gone(address),
            LOCAL_LATENCY,
        )
        join(end, other)

    def _handle(self, address, envelope):
        self._perform(self.core.handle(address, envelope))

    def _gone(self, address):
        del self._addresses[address]
        self._perform(self.core.gone(address))

    def _work(self):
        self._is_working = False
        self._perform(self.core.work())

    def _perform(self, sends):
        for send in sends:
            self._send(send.address, send.id, send.body)
        if self.core.has_work and not self._is_working:
            self._is_working = True
            self.after(self.world.random.random() * LOCAL_LATENCY / 4, self._work)
        self._plan_tick()

    def _plan_tick(self):
        at = self.world.now + self._tick_s()
        if at < self._tick_at:
            self._tick_at = at
            self.world.at(at, self.run, self._tick, at)

    def _tick_s(self):
        return self.core.tick_s(self.world.now)

    def _tick(self, at):
        if at == self._tick_at:
            self._tick_at = float("inf")
            self._perform(self.core.tick(self.world.now))

    def _send(self, address, id, body):
        if address is SUPERVISOR:
            self.node.audit.append(body)
        elif address is FENCE:
            self._fence_at = max(self._fence_at, self.world.now + self.node.disk_delay())
            self.world.at(self._fence_at, self.run, self._write_fence, body.group)
        elif end := self._addresses.get(address):
            if isinstance(body, Append):
                self.node.groups[body.group] = body.changes
                self.node.witness.on_proposed(body.changes)
            end.send(id, body)

    def _write_fence(self, group):
        self.node.unsynced_fence = group
        file = write_fence(self.node.disk, group)
        self._handle(FENCE, Envelope(PROTOCOL, 0, Fenced(group, file is not None)))
        if file:
            self.after(self.node.disk_delay(), self._sync_fence, file, group)

    def _sync_fence(self, file, group):
        try:
            file.sync()
        except OSError:
            return
        if self.node.unsynced_fence == group:
            self.node.unsynced_fence = None


class Member(Actor):
    """An actor that joins the broker, and joins again when it loses it."""

    role = None

    def __init__(self, node):
        super().__init__(node)
        self.broker = None
        self.after(0, self._join)

    def _join(self):
        self.broker = self.node.dial(self, self.on_message, self._lost)
        if self.broker:
            self.broker.send(0, Join(self.role, self.world.now))
            self.on_join()
        else:
            self.after(0.05, self._join)

    def _lost(self):
        self.broker = None
        self.on_lost()
        self._join()

    def send(self, id, body, client=None):
        if self.broker:
            self.broker.send(id, body, client)

    def on_join(self):
        pass

    def on_lost(self):
        self.core.broker_lost()


class WriterShell(Member):
    role = "writer"

    def __init__(self, node):
        super().__init__(node)
        uptime = Uptime(node.boots.to_bytes(16), self.world.clock)

        def open_journal(known):
            return Journal(node.disk, node.settings, uptime, node.audit.append, known)

        self.core = Writer(open_journal, self.send, node.audit.append, self._look)
        self._roster = None
        self._plan_tick()

    def _look(self, is_retry_due):
        if (roster := self.node.roster()) != self._roster:
            self._roster = roster
        return self.node.bad_edit or self._roster

    def run(self, action, *arguments):
        was_running = self.alive and not self.is_paused
        super().run(action, *arguments)
        if was_running and (journal := self.core._journal):
            self.node.witness.look(journal)

    def on_message(self, envelope):
        if isinstance(envelope.body, Append):
            self.node.witness.on_append(envelope.body.changes)
        self.core.handle(envelope.id, envelope.body)

    def _plan_tick(self):
        self.after(WRITER_TICK_S, self._tick)

    def _tick(self):
        self._plan_tick()
        self.core.tick()


class ReaderShell(Member):
    role = "reader"

    def __init__(self, node):
        super().__init__(node)
        self.core = Reader(node.disk, self.send, self.world.clock)

    def on_message(self, envelope):
        self.core.handle(envelope.id, envelope.body)
        self._work()

    def _work(self):
        if self.core.busy:
            self.core.work()
            self.after(LOCAL_LATENCY, self._work)


class Node:
    shells = {"broker": BrokerShell, "writer": WriterShell, "reader": ReaderShell}

    def __init__(self, world, settings):
        self.world, self.settings, self.name = world, settings, settings.name
        self.disk = SimulatedDisk(world.random, self._disk_step)
        self.actors = {}
        self.running = None
        self.boots = 0
        self.clock_error = 0.0
        self.audit = []
        self.steps = 0
        self.tally = Counter()
        """The disk steps by kind, such as `rename pack.tmp`, and the crashes before each kind."""
        self.crashes = {}
        """For a disk step's number, the crash that comes just before it."""
        self.crash_chance = self.error_chance = self.stall_chance = 0.0
        self.groups = {}
        self.unsynced_fence = None
        self.beyond_promise = []
        """The changes of groups whose fence met a power cut before it was synced."""
        self.witness = Witness(world)
        self.bad_edit, self.is_trimmed = None, False
        self._edits = [(0.0, {})]
        """Each time that the policies were set, and all of them by channel."""

    @property
    def policies(self):
        return self._edits[-1][1]

    def set_policies(self, policies):
        edited = self.policies | {policy.pattern: policy for policy in policies}
        earlier = [edit for edit in self._edits if edit[0] < self.world.now]
        self._edits = [*earlier, (self.world.now, edited)]

    def policies_between(self, start, end):
        """All that may have been in force, since an edit is not seen at once."""
        ends = [at + _NOTICED_S for at, _ in self._edits[1:]] + [end]
        return [own for (at, own), until in zip(self._edits, ends) if at <= end and until >= start]

    def roster(self):
        return Roster(policies=tuple(self.policies.values()))

    def start(self):
        for role in self.shells:
            self._start(role)
        return self

    def _start(self, role):
        if role not in self.actors or not self.actors[role].alive:
            self.actors[role] = self.shells[role](self)

    def dial(self, process, on_message, on_close):
        broker = self.actors["broker"]
        if not broker.alive:
            return None
        end = End(process, on_message, on_close, LOCAL_LATENCY)
        broker.accept(end)
        return end

    def disk_delay(self):
        return self.world.random.random() * (1.0 if self.world.chance(self.stall_chance) else 0.002)

    def kill(self, role, down_s=None):
        self.actors[role].kill()
        self.world.after(down_s or self.world.random.uniform(0.01, 0.3), self._start, role)

    def kill_all(self, down_s=None):
        for role in self.shells:
            self.kill(role, down_s)

    def cut_power(self, down_s=None):
        self.kill_all(down_s)
        self.beyond_promise += self.groups.get(self.unsynced_fence, [])
        self.unsynced_fence = None
        self.boots += 1
        self.disk.cut_power()

    def excused(self):
        """The tokens of the publishes that a power cut put beyond P3."""
        entries = (change for change in self.beyond_promise if isinstance(change, Entry))
        return {decode_payload(entry.batch.payload).token for entry in entries}

    def crash(self, kind):
        """A kind is `power`, `all`, or one role."""
        {"power": self.cut_power, "all": self.kill_all}.get(kind, lambda: self.kill(kind))()

    def _disk_step(self, operation, name):
        actor = self.running
        if not actor.alive:
            raise Killed  # A dead process runs no `finally`.
        self.steps += 1
        step = f"{operation} {re.sub(r'^(journal|index)/[^.]+[.]|/.*', '', name) or 'folder'}"
        self.tally[step] += 1
        kind = self.crashes.pop(self.steps, None)
        if kind is None and self.world.chance(self.crash_chance):
            kind = self.world.random.choice(("power", "all", "self"))
        if kind:
            self.tally[f"crash before {step}"] += 1
            role = next(role for role, other in self.actors.items() if other is actor)
            actor.kill()
            # What the step itself half did must be on the disk before the power goes.
            self.world.at(self.world.now - 1e-9, self.crash, role if kind == "self" else kind)
            raise Killed
        if self.world.chance(self.error_chance):
            raise failure(errno.EIO if operation == "sync" else errno.ENOSPC)
