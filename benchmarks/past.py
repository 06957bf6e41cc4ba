"""Writes the journal of a node that has run for a long time, without taking that long."""

import random
import time
from contextlib import closing
from itertools import islice
from pathlib import Path

from events import TYPE, readings

from tidelog.journal.clock import Uptime
from tidelog.journal.disk import File, LocalDisk, Mode
from tidelog.journal.journal import Journal
from tidelog.model.batch import Batch, Entry
from tidelog.model.event import Event
from tidelog.model.id_digests import fingerprints, make_digest
from tidelog.model.payload import Payload
from tidelog.model.settings import Settings
from tidelog.model.steps import finish
from tidelog.model.units import format_time
from tidelog.transport.directory.keys import ensure_keys
from tidelog.transport.directory.layout import NodeDirectory

SEGMENT_S = 600
SEGMENTS_PER_EPOCH = 25


def given_id(n: int) -> str | None:
    return f"reading-{n}" if n % 2 else None


class HastyDisk(LocalDisk):
    """It never syncs, and so has no use for space allocated ahead."""

    def open(self, name: str, mode: Mode = "read") -> File:
        file = super().open(name, mode)
        file.sync = file.allocate = lambda *_: None
        return file

    def sync_folder(self, folder: str) -> None:
        pass


class Past:
    """Segments of ten minutes and `each` readings, of which the last ends now."""

    def __init__(self, path: Path, segments: int, each: int) -> None:
        self.ends_at = time.time()
        self._path, self._each = path, each
        self._began_at = self.ends_at - segments * SEGMENT_S
        self._draw, self._readings = random.Random(3), enumerate(readings())
        self._epoch, self._stem = 0, ""
        directory = NodeDirectory(path)
        directory.create()
        ensure_keys(directory)

    def write(self, segments: int) -> None:
        """Adds the next ones, sealed but not packed."""
        clock_s = 0.0
        uptime = Uptime(self._draw.randbytes(16), lambda: clock_s)
        with closing(Journal(HastyDisk(self._path), Settings(), uptime, print)) as journal:
            journal.settle()
            first = journal.end.segment
            for _ in range(segments):
                entries = [self._entry(n, *one) for n, one in islice(self._readings, self._each)]
                journal.append(self._draw.getrandbits(64), entries)
                journal.confirm()
                clock_s += SEGMENT_S + 0.001  # So that no rounding puts a roll off.
                journal.maintain()
            assert journal.end.segment == first + segments

    def _entry(self, n: int, reading: dict, about: str) -> Entry:
        """What a broker makes of one publish, from a client that restarts when the node does."""
        number = n % (SEGMENTS_PER_EPOCH * self._each) + 1
        if number == 1:
            self._epoch, self._stem = self._draw.getrandbits(63), self._draw.randbytes(10).hex()
        at = self._began_at + n * SEGMENT_S / self._each + self._draw.uniform(0, 0.01)
        event = Event(reading, given_id(n), type=TYPE, subject=about)
        payload = Payload.of_one(event, f"{self._stem}{number:x}", format_time(at))
        prints = finish(fingerprints("events", "node", payload))
        digests = b"".join(make_digest(fingerprint, n + 1) for _, fingerprint in prints)
        batch = Batch("events", self._epoch, "node", number, 1, payload.encode())
        return Entry(n + 1, self._epoch, int(at * 1000), batch, digests, publisher="")
