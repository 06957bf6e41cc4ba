"""What a node really stored, read from its disk and not from its actors.

The simulated disk remembers the segments that were packed or removed. They are the truth that packs
and the state log are held to. The node must be at rest.
"""

from simulation.disk import SimulatedDisk
from tidelog.journal.files import list_all, without_leftovers
from tidelog.journal.history.pack import Pack
from tidelog.journal.record import Record
from tidelog.journal.scan import scan
from tidelog.journal.state_log import StateLog
from tidelog.journal.tail.segment import Segment
from tidelog.model.batch import Entry, PeerRun
from tidelog.model.paging import Slice
from tidelog.model.run import OpenRun
from tidelog.model.state import JournalState


def segments_of(node):
    """The changes in each segment that there ever was, by its number."""
    disk, segments = SimulatedDisk(random=None), {}
    disk.files = node.disk.removed | node.disk.files
    for number in (name.first for name in list_all(disk) if not name.is_pack):
        with Segment(disk, number) as segment:
            found = scan(segment.file, segment.salt, segment.first_group(), segment.file.size())
            bodies = [record.body for record in found if isinstance(record, Record)]
            segments[number] = [change for body in bodies for change in expanded(body)]
    return segments


def expanded(change):
    return OpenRun(change.run).entries() if isinstance(change, PeerRun) else [change]


def changes_of(node):
    return [change for changes in segments_of(node).values() for change in changes]


def events_in(entry):
    batch = entry.batch
    whole = Slice(batch.channel, batch.origin_name, entry.seq, entry.epoch, batch.payload)
    return whole.events(parse=True)


def events_of(node):
    entries = (change for change in changes_of(node) if isinstance(change, Entry))
    return [event for entry in entries for event in events_in(entry)]


def packs_of(node):
    return [name for name in without_leftovers(list_all(node.disk)) if name.is_pack]


def check_history(node):
    """Each pack holds what its segments did, but for events that are gone, and the state log says
    what follows from them all."""
    segments = segments_of(node)
    for name in packs_of(node):
        with Pack(node.disk, name) as pack:
            listed = pack.run_list()
            runs = [OpenRun(pack.run(listed, number)) for number in range(len(listed.offsets))]
        changes = [change for n in range(name.first, name.last + 1) for change in segments[n]]
        packed = [entry for run in runs for entry in run.entries()]
        seqs = {entry.seq for entry in packed}
        due = [
            change
            for change in changes
            if isinstance(change, Entry)
            and (change.seq in seqs or not node.witness.gone.has_any(*change.batch.span))
        ]
        assert packed == due, "a pack is not its segments"

    newest, state = max(segments), JournalState()
    for number in range(1, newest):
        for change in segments[number]:
            state.apply(change)
    logged = StateLog.open(node.disk, newest).state()
    assert logged == state, f"the state log is not its segments: {logged} against {state}"
