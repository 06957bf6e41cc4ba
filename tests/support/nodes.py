"""Real nodes, with the means to hurt them from outside."""

import json
import os
import shutil
import signal
import threading
from contextlib import contextmanager, suppress
from unittest import mock

import psutil

from support import json_lines, tidelog, wait_for
from support.forks import FAULTS
from support.releases import OURS
from tidelog.client import Event, TidelogError, connect
from tidelog.journal.disk import LocalDisk
from tidelog.journal.mark_and_fence import read_mark

ROLES = ("broker", "writer", "reader", "peer-link")


def group_members(group):
    members = []
    for process in psutil.process_iter():
        with suppress(ProcessLookupError, psutil.NoSuchProcess):
            if os.getpgid(process.pid) == group and process.status() != psutil.STATUS_ZOMBIE:
                members.append(process.pid)
    return members


class Faults:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir(exist_ok=True)

    def environment(self):
        return {"PYTHONPATH": FAULTS, "FAULT_RULES": str(self.folder)}

    def set(self, name, rule="stall"):
        (self.folder / f"{name}.reached").unlink(missing_ok=True)
        (self.folder / "new").write_text(str(rule))
        (self.folder / "new").replace(self.folder / name)

    def wait_until_reached(self, name):
        wait_for((self.folder / f"{name}.reached").exists)

    def clear(self):
        for rule in self.folder.iterdir():
            rule.unlink(missing_ok=True)


class Node:
    def __init__(self, dir, faults=None, release=OURS, **settings):
        """`release` runs the node. `bus` is always our client."""
        self.dir, self.faults, self.release, self.settings = dir, faults, release, settings
        self.name = settings.setdefault("name", dir.name)
        self.bus = connect(dir)
        self.process = None

    def start(self, **settings):
        self.settings |= settings
        with mock.patch.dict(os.environ, self.faults.environment() if self.faults else {}):
            self.process = self.release.start_node(self.dir, **self.settings)
        self.key, self.address = self.process.key, self.process.address
        self.settings["listen"] = self.address
        return self

    def stop(self):
        self.process.stop()
        assert not group_members(self.process.pid)

    def kill(self):
        """kill -9 of the whole group."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        wait_for(lambda: not group_members(self.process.pid))
        self.process.stop()
        self.process = None

    def restart(self, **settings):
        self.kill()
        return self.start(**settings)

    def upgrade(self, **settings):
        """Stops the node, and starts our release on its directory."""
        self.stop()
        self.release = OURS
        return self.start(**settings)

    def wipe(self):
        """Kills the node, and leaves only its key and its settings."""
        self.kill()
        kept = {name: (self.dir / name).read_bytes() for name in ("node.key", "tidelog.toml")}
        shutil.rmtree(self.dir)
        self.dir.mkdir(0o700)
        for name, content in kept.items():
            (self.dir / name).touch(0o600)
            (self.dir / name).write_bytes(content)
        return self

    def pid(self, role):
        return wait_for(lambda: self.bus.status()["actors"][role]["pid"])

    def kill_actor(self, role, how=signal.SIGKILL):
        os.kill(pid := self.pid(role), how)
        return pid

    def wait_until_replaced(self, role, pid, timeout=20.0):
        def replaced():
            actor = self.bus.status()["actors"][role]
            return actor["pid"] != pid and actor["state"] == "running"

        wait_for(replaced, timeout)

    def fill(self, channel, count, size=1000, **attributes):
        """Publishes the numbers below `count`, and returns their receipts."""
        receipts = []
        for start in range(0, count, size):
            events = [Event(n, **attributes) for n in range(start, min(count, start + size))]
            receipts += self.bus.publish_many(channel, events)
        return receipts

    def data(self, channel="*", **selection):
        return [event.data for event in self.bus.read(channel, **selection)]

    def ids(self, channel="*", **selection):
        return [event.id for event in self.bus.read(channel, **selection)]

    def count(self, channel):
        """Unlike reading, it costs little however large the events are."""
        return sum(own["events"] for own in self.bus.status()["channels"] if own["name"] == channel)

    def peer(self, name):
        return next(peer for peer in self.bus.status()["peers"] if peer["name"] == name)

    def channel(self, name):
        """Its row of `channel list`."""
        rows = json.loads(tidelog("channel", "list", "--json", "--dir", self.dir).stdout)
        return next(row for row in rows if row["name"] == name)

    def set_channel(self, pattern, **fields):
        """Returns once the policy is in force."""
        self.process.set_channel(pattern, **fields)
        tidelog("channel", "list", "--dir", self.dir)

    def audit(self, kind):
        records = json_lines(tidelog("audit", "--dir", self.dir).stdout)
        return [record for record in records if record["kind"] == kind]

    def segments(self):
        """While the node runs, packing may take any but the last at any moment."""
        return sorted(self.dir.glob("journal/*.seg"))

    def packs(self):
        """While the node runs, merging may take any of them."""
        return sorted(self.dir.glob("journal/*.pack"))

    def segment_numbers(self):
        """Those that are kept, packed or not."""
        mark = read_mark(LocalDisk(self.dir))
        return range(mark.oldest_segment, mark.end.segment + 1)

    def wait_until_packed(self):
        """Until the tail is the only segment. Merging may go on."""
        wait_for(lambda: self.packs() and len(self.segments()) == 1)


def link(dialler, listener, address=None, **grants):
    """`grants` and flags are the dialler's. The listener shares everything."""
    listener.process.add_peer(dialler.name, dialler.key)
    dialler.process.add_peer(listener.name, listener.key, address or listener.address, **grants)


@contextmanager
def steady_load(node, channel="load", publishers=2):
    """Yields, for each publisher, the list of (id, outcome) so far."""
    stop = threading.Event()
    ledgers = [[] for _ in range(publishers)]

    def publish(number, ledger):
        while not stop.is_set():
            id = f"{number}-{len(ledger)}"
            try:
                receipt = node.bus.publish(channel, len(ledger), id=id, subject=str(number))
                ledger.append((id, "duplicate" if receipt.duplicate else "stored"))
            except TidelogError as error:
                ledger.append((id, error.code))

    threads = [threading.Thread(target=publish, args=pair) for pair in enumerate(ledgers)]
    for thread in threads:
        thread.start()
    try:
        yield ledgers
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def stored(ledger):
    return [id for id, outcome in ledger if outcome == "stored"]


def wait_for_progress(ledger, events=50):
    goal = len(stored(ledger)) + events
    wait_for(lambda: len(stored(ledger)) >= goal)
