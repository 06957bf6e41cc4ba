"""A directory of format 1 is opened, written to and packed, under crashes and a failing disk."""

import json
from collections import Counter
from pathlib import Path

from simulation import promises
from simulation.clients import Client, history, publish
from simulation.disk import Inode
from simulation.node import Node
from simulation.scale import small_history
from simulation.world import World
from tidelog.journal.clock import Uptime
from tidelog.journal.disk import LocalDisk
from tidelog.journal.files import list_all
from tidelog.journal.journal import Journal
from tidelog.journal.tail.recovery import read_tail
from tidelog.journal.tail.segment import Segment
from tidelog.model.arrivals import CLOCK
from tidelog.model.event import Event
from tidelog.model.settings import Settings
from tidelog.model.state import End

FROZEN = Path(__file__).parents[1] / "format1"
CHANNEL = "new"


def run(seed, crashes=None):
    """With `crashes`, those are the only faults. Returns what happened, by kind."""
    with small_history(seed):
        world = World(seed)
        retention_size = (None, None, 4000, 6000)[seed % 4]
        node = Node(world, Settings(name="hub", segment_size=3000, retention_size=retention_size))
        fill(node.disk, FROZEN / "node")
        if crashes is None:
            node.crash_chance = world.random.choice((0.01, 0.05))
            node.error_chance = world.random.choice((0, 0.05))
        node.crashes, ledger = dict(crashes or {}), []
        client = Client(node.start(), timeout_s=5)
        for number in range(2):
            client.finish(publish(client, ledger, "p", CHANNEL, [Event([f"p:{number}", ""])]))
        world.run(0.6)
        happened = node.tally + Counter({"disk steps": node.steps})

        node.crashes, node.crash_chance, node.error_chance = {}, 0, 0
        is_packed = world.run(90, lambda: sum(not n.is_pack for n in list_all(node.disk)) == 1)
        assert is_packed, "packing never finished"
        node.cut_power()
        check(node, ledger, client.finish(history(client)))
        return happened


def fill(disk, folder):
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        name, data = str(path.relative_to(folder)), path.read_bytes()
        disk.files[name] = disk.durable_files[name] = Inode(bytearray(data), bytearray(data))


def state_before():
    disk = LocalDisk(FROZEN / "node")
    with Segment(disk, max(list_all(disk)).first) as newest:
        tail = read_tail(newest, newest.checkpoint()[0], End(newest.number, newest.file.size()))
    return tail.state


def check(node, ledger, events):
    retains = node.settings.retention_size is not None
    old = [event.cursor for event in events if event.channel != CHANNEL]
    lines = (FROZEN / "events.jsonl").read_text().splitlines()
    frozen = [json.loads(line)["cursor"] for line in lines]
    assert old == frozen[len(frozen) - len(old) if retains else 0 :], "an old event was lost"
    new = [event for event in events if event.channel == CHANNEL]
    excused = {attempt.token for attempt in ledger} if node.beyond_promise else set()
    promises.check_publishes(ledger, new, retains, excused)

    node.kill_all(down_s=60)
    node.disk.step = lambda operation, name: None
    uptime = Uptime(bytes(16), node.world.clock)
    journal = Journal(node.disk, node.settings, uptime, node.audit.append)
    before, state = state_before(), journal.state
    controls = {table: own for table, own in state.controls.items() if table != CLOCK}
    assert controls == before.controls, "a consumer, a peer or the catalog was lost"
    assert (state.holes, state.gaps) == (before.holes, before.gaps), "a hole or a gap was lost"
    assert not before.held.minus(state.held), "a held range was lost"
    kept = Counter(event.channel for event in events)
    for name, tally in before.channels.items():
        removed = journal.removed.channels.get(name)
        assert state.channels[name] == tally, "a channel's count was lost"
        assert tally.events - (removed.events if removed else 0) == kept[name], "a count is wrong"
