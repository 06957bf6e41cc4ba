"""Writes the journal of a node that has run for a long time, without taking that long."""

import random
import time
from contextlib import closing
from itertools import islice
from pathlib import Path
from unittest import mock

from events import TYPE, readings

from tidelog.journal import disk
from tidelog.journal.clock import Uptime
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


def write_past(path: Path, segments: int, each: int, ends_at: float) -> None:
    """Leaves sealed segments of ten minutes and `each` readings, and none of them packed."""
    directory = NodeDirectory(path)
    directory.create()
    ensure_keys(directory)
    draw, walk, clock_s = random.Random(3), readings(), 0.0
    began_at, per_epoch = ends_at - segments * SEGMENT_S, SEGMENTS_PER_EPOCH * each
    epochs = [
        (draw.getrandbits(63), draw.randbytes(10).hex())
        for _ in range(0, segments, SEGMENTS_PER_EPOCH)
    ]

    def entry(n: int, reading: dict, about: str) -> Entry:
        """What a broker makes of one publish, from a client that restarts when the node does."""
        (epoch, stem), number = epochs[n // per_epoch], n % per_epoch + 1
        at = began_at + n * SEGMENT_S / each + draw.uniform(0, 0.01)
        event = Event(reading, given_id(n), type=TYPE, subject=about)
        payload = Payload.of_one(event, f"{stem}{number:x}", format_time(at))
        prints = finish(fingerprints("events", "node", payload))
        digests = b"".join(make_digest(fingerprint, n + 1) for _, fingerprint in prints)
        batch = Batch("events", epoch, "node", number, 1, payload.encode())
        return Entry(n + 1, epoch, int(at * 1000), batch, digests, publisher="")

    uptime = Uptime(time.time_ns().to_bytes(16), lambda: clock_s)
    with (
        mock.patch.object(disk, "_sync", lambda fd, is_folder=False: None),
        closing(Journal(disk.LocalDisk(path), Settings(), uptime, print)) as journal,
    ):
        journal.settle()
        for segment in range(segments):
            numbered = enumerate(islice(walk, each), segment * each)
            journal.append(segment + 1, [entry(n, *reading) for n, reading in numbered])
            journal.confirm()
            clock_s += SEGMENT_S
            journal.maintain()
        assert len(journal.files) == segments
