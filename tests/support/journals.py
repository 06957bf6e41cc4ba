"""Directories of a size or a content that would take too long to publish."""

import secrets
from contextlib import contextmanager

from tidelog.model.batch import Batch, Entry
from tidelog.model.event import Event
from tidelog.model.payload import Payload
from tidelog.tools.access import open_journal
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
def filling(path):
    directory = NodeDirectory(path)
    directory.create()
    ensure_keys(directory)
    with open_journal(directory) as journal:
        yield (filled := Filling(journal))
        filled.flush()
