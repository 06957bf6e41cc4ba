"""Notes when one node's events were stored, and when they went.

It looks into the writer after each of its steps. What it sees is judged after the run, against what
consumers and peers had really done by then.
"""

from copy import copy
from dataclasses import dataclass

from tidelog.model.batch import Stored
from tidelog.model.ranges import Inventory


@dataclass
class Removal:
    after: float
    """When the events were last known to be there."""
    at: float
    gone: Inventory
    superseded: Inventory
    """A part of `gone`."""
    head: int


class Witness:
    def __init__(self, world):
        self._world = world
        self.removals = []
        self.gone, self.returned = Inventory(), Inventory()
        self.proposed_at, self.written_at = {}, {}
        """For each sequence number: when the broker sent its event, and when the writer got it."""
        self._seen, self._looked_at = None, 0.0

    def fork(self):
        """For a backup, whose story goes another way from here."""
        fork = copy(self)
        for name in ("removals", "gone", "returned", "proposed_at", "written_at"):
            setattr(fork, name, getattr(self, name).copy())
        return fork

    def on_proposed(self, changes):
        self.proposed_at |= self._now_for(changes)

    def on_append(self, changes):
        self.written_at |= self._now_for(changes)

    def _now_for(self, changes):
        stored = (change for change in changes if isinstance(change, Stored))
        return {seq: self._world.now for own in stored for seq in range(own.seq, own.last + 1)}

    def look(self, journal):
        history, now = journal.history, self._world.now
        if (seen := (history, history.changes)) != self._seen:
            gone = history.removed.held.copy()
            gone.update(history.dropped.held)
            self.returned.update(self.gone.minus(gone))
            if fresh := gone.minus(self.gone):
                superseded = fresh.shared_with(history.dropped.superseded)
                head = journal.state.head
                self.removals.append(Removal(self._looked_at, now, fresh, superseded, head))
                self.gone.update(fresh)
            self._seen = seen
        self._looked_at = now
