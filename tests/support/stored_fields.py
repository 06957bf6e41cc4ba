"""Every structure in a node's directory, with its fields by name, as in format2/fields.json.

A field that is renamed needs its old name put back here, since that file never changes.
"""

from zlib import crc32

from msgspec import Raw, Struct, msgpack, structs

from tidelog.actors.broker.imports import _Note
from tidelog.journal.disk import LocalDisk
from tidelog.journal.files import list_all
from tidelog.journal.history import pack
from tidelog.journal.mark_and_fence import read_fence, read_mark
from tidelog.journal.record import read_records
from tidelog.journal.state_log import StateLog
from tidelog.journal.tail import segment
from tidelog.model.arrivals import Reading
from tidelog.model.batch import Control, PeerRun, Run
from tidelog.model.catalog import EventType
from tidelog.model.consumers import Consumer
from tidelog.model.peer_record import PeerRecord
from tidelog.model.run import OpenRun

_TABLES = {
    "catalog": EventType,
    "clock": Reading,
    "consumers": Consumer,
    "imports": _Note,
    "peers": PeerRecord,
}
_OF_A_PACK = "last_seq", "arrival_ms", "list_offset", "size", "shed", "made_s"


def stored_fields(path):
    disk = LocalDisk(path)
    mark = read_mark(disk)
    log = StateLog.open(disk, mark.end.segment)
    state = log.state()
    found = {
        "mark": [mark],
        "fence": sorted(read_fence(disk)),
        "state": [state],
        "dropped": [log.dropped()],
        "removed": [log.removed(mark.oldest_segment)],
    }
    controls = [
        (table, own) for table, records in state.controls.items() for own in records.values()
    ]
    for name in list_all(disk):
        with pack.open_file(disk, name) as opened:
            found[name.path] = parts = [opened.header]
            start, end = segment.HEADER_BYTES, mark.end.offset
            if name.is_pack:
                start, end = pack.HEADER_BYTES, opened.size
                parts += [getattr(opened, field) for field in _OF_A_PACK]
            for record in read_records(opened.file, opened.salt, start, end):
                parts.append(body := record.body)
                if isinstance(body, Run | PeerRun):
                    run = OpenRun(body if isinstance(body, Run) else body.run)
                    parts += run.entries()
                    parts += [run.table, run.batches] if run.is_table else []
                elif isinstance(body, Control):
                    controls.append((body.table, body.value))
    for table, record in controls:
        found.setdefault(table, []).append(msgpack.decode(record, type=_TABLES[table]))
    return {where: by_name(parts) for where, parts in found.items()}


def by_name(value):
    """As JSON, in which only a structure is an object. Bytes stand as their checksum."""
    if isinstance(value, Struct):
        return {name: by_name(own) for name, own in structs.asdict(value).items()}
    if isinstance(value, dict | frozenset):
        return by_name(sorted(value.items() if isinstance(value, dict) else value))
    if isinstance(value, list | tuple):
        return list(map(by_name, value))
    return f"{crc32(value):08x}" if isinstance(value, bytes | Raw) else value


def as_far_as(recorded, value):
    """`value`, less the fields that a later release has added at the ends of its structures."""
    if isinstance(recorded, dict) and isinstance(value, dict):
        pairs = zip(recorded.items(), value.items())
        return {name: as_far_as(old, own) for (was, old), (name, own) in pairs if name == was}
    if isinstance(recorded, list) and isinstance(value, list) and len(recorded) == len(value):
        return list(map(as_far_as, recorded, value))
    return value
