"""Journals without a node: to hurt, or of a size or content that would take too long to publish."""

import secrets
import shutil
from contextlib import closing, contextmanager

from msgspec.structs import replace

from tidelog.journal.clock import Uptime
from tidelog.journal.disk import LocalDisk
from tidelog.journal.files import list_all
from tidelog.journal.history.pack import Pack
from tidelog.journal.history.packing import Thinning, pack
from tidelog.journal.history.plan import MOST_FILES
from tidelog.journal.journal import Journal
from tidelog.journal.repair import repair
from tidelog.journal.replay import Replay, Search
from tidelog.journal.verify import verify
from tidelog.model.batch import Batch, Entry
from tidelog.model.event import Event
from tidelog.model.payload import Payload
from tidelog.model.settings import Settings
from tidelog.model.state import JournalState
from tidelog.model.steps import finish
from tidelog.transport.directory.keys import ensure_keys
from tidelog.transport.directory.layout import NodeDirectory


class Filling:
    def __init__(self, journal):
        self.journal, self._epoch, self._changes = journal, secrets.randbits(63), []
        self.head, self._firsts = journal.state.head, {}

    def add(self, channel, *events):
        """Returns the entry, which may be changed until the next `flush`."""
        payload = Payload.of(events or [Event()], f"{self.head:024x}", "2001-01-01T00:00:00Z")
        first = self._firsts.get(channel, 1)
        batch = Batch(channel, self._epoch, "a", first, len(events) or 1, payload.encode())
        self._changes.append(Entry(self.head + 1, self._epoch, 0, batch))
        self.head, self._firsts[channel] = self.head + batch.count, first + batch.count
        return self._changes[-1]

    def flush(self):
        if self._changes:
            self.journal.append(secrets.randbits(64), self._changes)
            self.journal.confirm()
            self.journal.maintain()
            self._changes = []


@contextmanager
def filling(path, **settings):
    directory = NodeDirectory(path)
    directory.create()
    ensure_keys(directory)
    disk, uptime = LocalDisk(path), Uptime.of_this_machine()
    with closing(Journal(disk, Settings(**settings), uptime, lambda _: None)) as journal:
        journal.settle()
        yield (filled := Filling(journal))
        filled.flush()


class QuickDisk(LocalDisk):
    """These tests open thousands of journals, and cut no power."""

    def open(self, name, mode="read"):
        file = super().open(name, mode)
        file.sync = lambda: None
        return file

    def sync_folder(self, folder):
        pass


class Store:
    def __init__(self, path, **settings):
        path.mkdir(exist_ok=True)
        self.path, self.disk, self.settings = path, QuickDisk(path), Settings(**settings)
        self.audit, self.uptime_s, self.boot = [], 0.0, bytes(16)

    def open(self, **settings):
        uptime = Uptime(self.boot, lambda: self.uptime_s)
        journal = Journal(self.disk, replace(self.settings, **settings), uptime, self.audit.append)
        journal.settle()
        return journal

    def write(self, *groups, crash=False, events=1):
        """Each group is a count of entries. After a `crash` the last is undecided."""
        journal = self.open()
        for size in groups:
            journal.confirm()
            journal.maintain()
            head = journal.state.head
            journal.append(head + 1, [entry(head + n * events + 1, events) for n in range(size)])
        if not crash:
            journal.confirm()
        journal.close()

    def seal(self):
        """Rolls the tail, however small it is."""
        with closing(self.open(segment_size=1)) as journal:
            journal.maintain()

    def pack(self):
        """Does all the packing and merging that is due."""
        with closing(self.open()) as journal:
            while pack_once(self.disk, journal):
                pass

    def replay(self):
        with closing(self.open()) as journal:
            replay = Replay(self.disk)
            replay.advance(journal.oldest_segment, journal.end)
            replay.learn_drops(journal.history.dropped.serial)
            return replay

    def read(self):
        """The first sequence number of each entry."""
        replay = self.replay()
        blocks = replay.forward(replay.floor(), self.state().head, Search())
        return [entry.seq for entries in blocks for entry in entries]

    def state(self):
        with closing(self.open()) as journal:
            return journal.state

    def packs(self):
        return sorted(self.path.glob("journal/*.pack"))

    def segments(self):
        return sorted(self.path.glob("journal/*.seg"))

    def files(self):
        return {path: path.read_bytes() for path in self.path.rglob("*") if path.is_file()}

    def restore(self, files):
        shutil.rmtree(self.path)
        for path, data in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)

    def faults(self):
        return verify(self.disk, None, lambda *_: None).faults

    def repair(self):
        outcome = repair(self.disk, lambda *_: None)
        assert not self.faults()
        return outcome


def pack_once(disk, journal, most_files=MOST_FILES):
    """Returns whether anything was due."""
    files, needs_summary = journal.plan_packing((), most_files)
    if files:
        summary = JournalState() if needs_summary else None
        thinning = Thinning(
            journal.history.dropped, journal.history.shed_by(files), journal.clock()
        )
        finish(pack(disk, files, summary, thinning))
        journal.swap(files, summary)
    return bool(files)


def entry(seq, count=1):
    events = [Event(n, subject=f"s{seq}") for n in range(seq, seq + count)]
    payload = Payload.of(events, "t", "2001-01-01T00:00:00Z").encode()
    return Entry(seq, 7, 1000, Batch("c", 7, "a", seq, count, payload))


def run_offsets(path):
    """Where each run of a pack starts, and then where the list of them does."""
    disk = LocalDisk(path.parents[1])
    with Pack(
        disk, next(name for name in list_all(disk) if name.path.endswith(path.name))
    ) as opened:
        return [*opened.run_list().offsets, opened.list_offset]


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1 << offset % 8
    path.write_bytes(data)
