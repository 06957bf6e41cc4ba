"""What a node really stored, read from its disk and not from its actors."""

from simulation.disk import SimulatedDisk
from tidelog.journal.record import Record
from tidelog.journal.scan import scan
from tidelog.journal.tail.segment import Segment, list_segments
from tidelog.model.batch import Entry
from tidelog.model.paging import Slice


def changes_of(node):
    """In order, those that retention removed included. The node must be at rest."""
    disk = SimulatedDisk(random=None)
    disk.files = node.disk.removed | node.disk.files
    for number in list_segments(disk):
        with Segment(disk, number) as segment:
            _, start = segment.checkpoint()
            found = scan(segment.file, segment.salt, start, segment.file.size())
            yield from (record.body for record in found if isinstance(record, Record))


def events_in(entry):
    batch = entry.batch
    whole = Slice(batch.channel, batch.origin_name, entry.seq, entry.epoch, batch.payload)
    return whole.events(parse=True)


def events_of(node):
    entries = (change for change in changes_of(node) if isinstance(change, Entry))
    return [event for entry in entries for event in events_in(entry)]
